"""Printing. Names, reasons and answers come from users, so they are never markup or escapes."""

import json
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from rampgate.messages.tables import visible

console = Console(markup=False, highlight=False, emoji=False)
errors = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)

DECISION_STYLES = {
    "promote": "bold green",
    "rollback": "bold red",
    "hold": "bold yellow",
    "stop": "bold yellow",
}


def plain(value: object, style: str = "") -> Text:
    """Text for Rich in which control characters are shown, not obeyed."""
    return Text(visible(str(value)), style)


def say(value: object, style: str = "") -> None:
    console.print(plain(value, style), soft_wrap=True)


def warn(value: object, style: str = "") -> None:
    """On standard error, where it cannot spoil a result that is piped on."""
    errors.print(plain(value, style))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_section(title: str, lines: Sequence[str], style: str = "") -> None:
    if lines:
        say(f"\n{title}", "bold")
    for line in lines:
        say(f"  {line}", style)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """A heading that begins with > is a column of figures. Cells with no heading are left out."""
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        figures = heading.startswith(">")
        table.add_column(
            heading.lstrip(">"), justify="right" if figures else "left", overflow="fold"
        )
    for row in rows:
        cells = [cell if isinstance(cell, Text) else plain(cell) for cell in row]
        table.add_row(*cells[: len(headings)])
    console.print()
    console.print(table)
