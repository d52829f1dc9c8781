"""What commands print. Names and messages come from users, so none of them can steer the terminal."""

from collections.abc import Iterable, Sequence

import click
import orjson
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNLIMITED_WIDTH = 10_000


class Failure(click.ClickException):
    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(plain(" ".join(message.split())))
        self.exit_code = exit_code  # type: ignore[misc]


def plain(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(line: str = "") -> None:
    click.echo(plain(line))


def print_json(document: object) -> None:
    click.echo(orjson.dumps(document, option=orjson.OPT_INDENT_2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str | Sequence[str]]]) -> None:
    """A cell is one line or several. Piped output is never wrapped, so that grep works."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(Text(plain(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text("\n".join(map(plain, [cell] if isinstance(cell, str) else cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    console.print(table)


def pairs(values: dict[str, str]) -> list[str]:
    return [f"{name} {value}" for name, value in values.items()]
