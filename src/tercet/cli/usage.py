"""`tercet usage`."""

import csv
import io
import re
import sys
from collections.abc import Sequence
from decimal import Decimal

from tercet.cli.access import open_place
from tercet.cli.options import Options
from tercet.cli.progress import Progress
from tercet.cli.terminal import Writer, harmless, one_line
from tercet.schema import codec
from tercet.schema.messages import Usage
from tercet.schema.money import EXACT, NOTHING, write_amount
from tercet.schema.owners import DailyUsage, Owners

_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "estimated_tokens")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|['\t\r\n]")
"""What a spreadsheet would run, and the mark that keeps it from that, so that the mark can always be taken off."""


async def show(
    options: Options, owner: str | None, since: str | None, until: str | None, as_csv: bool, as_json: bool
) -> None:
    rows: list[DailyUsage] = []
    cursor = None
    with Progress("Reading") as progress:
        async with open_place(options) as place:
            while True:
                rows += (page := await Owners(place.sessions).list_usage(owner, since, until, cursor))
                progress.update(f"{len(rows):,} rows")
                if (cursor := page.cursor) is None:
                    break
    out = Writer(sys.stdout)
    if as_json:
        out.json(codec.encode({"usage": rows}))
    elif as_csv:
        out.write(_csv(rows))
    elif rows:
        _write_table(out, rows)
    else:
        Writer(sys.stderr).line("There is no usage.")


def _csv(rows: Sequence[DailyUsage]) -> str:
    """Text is quoted, for readers that split at another separator."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(("day", "owner", "model", "steps", *_TOKENS, "cost"))
    for row in rows:
        tokens = [getattr(row.usage, name) for name in _TOKENS]
        writer.writerow((row.day, _cell(row.owner or ""), _cell(row.model), row.steps, *tokens, _Plain(row.cost)))
    return text.getvalue()


class _Plain(Decimal):
    """Written with no exponent."""

    def __str__(self) -> str:
        return write_amount(self)


def _cell(text: str) -> str:
    text = harmless(text)
    return f"'{text}" if _FORMULA.match(text) else text


def _write_table(out: Writer, rows: Sequence[DailyUsage]) -> None:
    def figures(steps: int, usage: Usage, cost: Decimal) -> tuple[str, ...]:
        return f"{steps:,}", f"{usage.input_tokens:,}", f"{usage.output_tokens:,}", write_amount(cost)

    lines: list[tuple[str, ...]] = [("DAY", "OWNER", "MODEL", "STEPS", "INPUT", "OUTPUT", "COST")]
    steps, usage, cost = 0, Usage(), NOTHING
    for row in rows:
        names = one_line(row.owner or "-", 256), one_line(row.model, 256)
        lines.append((row.day, *names, *figures(row.steps, row.usage, row.cost)))
        steps, usage, cost = steps + row.steps, usage + row.usage, EXACT.add(cost, row.cost)
    lines.append(("Total", "", "", *figures(steps, usage, cost)))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = [*map(str.ljust, line[:3], widths), *map(str.rjust, line[3:], widths[3:])]
        out.line(("  ".join(cells), "bold" if line is lines[0] or line is lines[-1] else ""))
