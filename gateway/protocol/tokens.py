"""Tokens for one tenant, and for metrics. They follow from the operator's: none is stored, and all change with it."""

import hmac
from urllib.parse import quote


def console_link(url: str, token: str, *, has_tenants: bool) -> str:
    """`url` is a gateway's, with no path."""
    return f"http{url.removeprefix('ws')}/{'t/default' if has_tenants else ''}#{quote(token, safe='')}"


def tenant_token(operator_token: str, tenant: str) -> str:
    signature = hmac.digest(operator_token.encode(), f"tercet tenant {tenant}".encode(), "sha256")
    return f"{tenant}.{signature.hex()}"


def metrics_token(operator_token: str) -> str:
    return f"tercet_metrics_{hmac.digest(operator_token.encode(), b'tercet metrics', 'sha256').hex()}"


def tenant_of(token: str, operator_token: str) -> str | None:
    """The tenant that `token` was derived for, if it was."""
    tenant = token.rpartition(".")[0]
    return tenant if hmac.compare_digest(token.encode(), tenant_token(operator_token, tenant).encode()) else None
