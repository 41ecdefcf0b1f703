"""`tercet token`."""

import click

from tercet.cli.access import last_address
from tercet.cli.options import Options
from tercet.gateway.protocol import tokens
from tercet.gateway.protocol.link import check_token
from tercet.runtime.tenant_stores import check_tenant_name
from tercet.schema.errors import InvalidParams


async def print_token(options: Options, tenant: str | None, metrics: bool) -> None:
    if tenant is None and not metrics:
        address = await last_address(options)
        click.echo(tokens.console_link(address.url, address.token, has_tenants=address.has_tenants))
        return
    if tenant is not None and metrics:
        raise InvalidParams("metrics are of the whole server: leave out the tenant, or --metrics")
    name = None if tenant is None else check_tenant_name(tenant)
    operator = (await last_address(options)).token if options.token is None else check_token(options.token)
    click.echo(tokens.metrics_token(operator) if name is None else tokens.tenant_token(operator, name))
