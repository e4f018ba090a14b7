"""Printing. Names, reasons and answers come from users, so they are never markup or escapes."""

import json

from rich.console import Console
from rich.text import Text

from rampgate.messages.tables import visible

console = Console(markup=False, highlight=False, emoji=False)
errors = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


def plain(value: object, style: str = "") -> Text:
    """Text for Rich in which control characters are shown, not obeyed."""
    return Text(visible(str(value)), style)


def say(value: object, style: str = "") -> None:
    console.print(plain(value, style), soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))
