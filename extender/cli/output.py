"""What commands print. Names and messages come from users, so none of them can steer the terminal."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import click
import yaml

from policy.model import quantity
from policy.model.fields import Json
from policy.model.text import printable, printable_json

NO_HEADERS, SORT_BY = "no_headers", "sort_by"
_GAP = "   "
_NAMES_SHOWN = 3

Cell = str | Sequence[str]


class Failure(click.ClickException):
    """An error that the user can put right. It is shown as one line."""

    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(printable(" ".join(message.split())))
        self.exit_code = exit_code  # type: ignore[misc]


def say(line: str = "") -> None:
    click.echo(printable(line))


def note(line: str = "") -> None:
    """A line around a table. With --no-headers it goes to standard error, so that only rows are piped."""
    click.echo(printable(line), err=bool(_option(NO_HEADERS)))


def progress(line: str) -> None:
    """Overwrites the last one. Only a terminal gets it."""
    if sys.stderr.isatty():
        click.echo(f"\r\x1b[K{line}", nl=False, err=True)


def print_json(document: object) -> None:
    click.echo(printable_json(document))


def print_report(report: Json, form: str, as_table: Callable[[Json, bool], None]) -> None:
    """`as_table` is told whether to be wide."""
    if form == "json":
        print_json(report)
    elif form == "yaml":
        click.echo(yaml.safe_dump(json.loads(printable_json(report)), sort_keys=False), nl=False)
    else:
        as_table(report, form == "wide")
        if "policy" in report:
            note(f"Policy: {report['policy']}.")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Nothing is ever wrapped. A cell may have several lines, which are joined unless a terminal shows them."""
    cells = [[list(map(printable, [cell] if isinstance(cell, str) else cell)) for cell in row] for row in rows]
    if column := _option(SORT_BY):
        index = _column(headers, column.removeprefix("-"))
        key = _age if headers[index] == "AGE" else _sort_key
        cells.sort(key=lambda row: key(" ".join(row[index])), reverse=column.startswith("-"))
    if not sys.stdout.isatty():
        cells = [[["; ".join(cell)] for cell in row] for row in cells]
    lines = [] if _option(NO_HEADERS) else [list(map(printable, headers))]
    for row in cells:
        lines.append(
            [(cell[0] if cell else "") or "-" * bool(header) for header, cell in zip(headers, row, strict=True)]
        )
        lines += [[cell[n] if n < len(cell) else "" for cell in row] for n in range(1, max(map(len, row)))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo(_GAP.join(map(str.ljust, line, widths)).rstrip())


def pairs(values: dict[str, str]) -> list[str]:
    return [f"{name} {value}" for name, value in values.items()]


def some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _option(name: str) -> Any:
    context = click.get_current_context(silent=True)
    return context and context.meta.get(name)


def _column(headers: Sequence[str], wanted: str) -> int:
    names = [header.lower().replace(" ", "-") for header in headers]
    if wanted.lower() not in names:
        raise Failure(f"--sort-by: there is no column {wanted}, only {', '.join(filter(None, names))}")
    return names.index(wanted.lower())


def _age(cell: str) -> tuple[int, int, str]:
    """Here 5m is five minutes."""
    return 0, int(cell[:-1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[cell[-1]] if cell else 0, ""


def _sort_key(cell: str) -> tuple[int, int, str]:
    """Amounts go by their value, so 500m is less than 2."""
    with suppress(ValueError):
        return 0, quantity.parse(cell.removeprefix("-")) * (-1 if cell.startswith("-") else 1), ""
    return 1, 0, cell


def with_node_counts(causes: dict[str, int]) -> list[str]:
    return [f"{cause} ({count} node{'s' * (count > 1)})" for cause, count in causes.items()]
