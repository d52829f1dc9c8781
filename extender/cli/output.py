"""What commands print. Names and messages come from users, so none of them can steer the terminal."""

from collections.abc import Iterable, Sequence

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from policy.model.text import printable, printable_json

_UNLIMITED_WIDTH = 10_000


class Failure(click.ClickException):
    """An error that the user can put right. It is shown as one line."""

    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(printable(" ".join(message.split())))
        self.exit_code = exit_code  # type: ignore[misc]


def say(line: str = "") -> None:
    click.echo(printable(line))


def print_json(document: object) -> None:
    click.echo(printable_json(document))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str | Sequence[str]]]) -> None:
    """A cell is one line or several. Piped output is never wrapped, so that grep works."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(Text(printable(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text("\n".join(map(printable, [cell] if isinstance(cell, str) else cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    console.print(table)


def pairs(values: dict[str, str]) -> list[str]:
    return [f"{name} {value}" for name, value in values.items()]
