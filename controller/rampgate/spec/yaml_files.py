"""YAML files as plain data, read as Kubernetes would read them."""

import sys
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from rampgate.errors import UserError

MAX_BYTES = 2 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 200_000

_HINTS = {
    b"\n\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}".encode(): "the file has no-break spaces, so type plain ones instead",
    b"?}": "put a text that has a ? in quotes",
    b"?,": "put a text that has a ? in quotes",
    b"?]": "put a text that has a ? in quotes",
    b"```": "take out the ``` lines around it",
}


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen: set[str] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{key.value} is given twice; keep one, or part documents with ---"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> object:
        """YAML 1.1 reads 1:30 as 90 and 010 as 8. Nobody means that."""
        digits = node.value.lstrip("+-")
        if ":" in digits or (digits.isdigit() and digits.startswith("0") and digits != "0"):
            return node.value
        return yaml.SafeLoader.yaml_constructors[node.tag](self, node)

    def construct_text(self, node: yaml.ScalarNode) -> object:
        return node.value


_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_text)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)


def read_bytes(path: Path) -> bytes:
    """A file's content, or standard input's for `-`."""
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path}: is larger than the limit of {MAX_BYTES >> 20} MiB")
    return content


def parse_documents(content: bytes, origin: str) -> list[Any]:
    """The documents that are not empty."""
    try:
        documents = [item for item in yaml.load_all(content, _Loader) if item is not None]
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}:" if error.problem_mark else ""
        hint = next((f"; {fix}" for sign, fix in _HINTS.items() if sign in content), "")
        raise UserError(f"{origin}:{line} {error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{origin}: {error.reason} at {error.position}; save it as UTF-8") from None
    except RecursionError:
        raise UserError(f"{origin}: is nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise UserError(f"{origin}: {error}") from None
    _check_size(documents, origin)
    return documents


def read_documents(path: Path) -> list[Any]:
    return parse_documents(read_bytes(path), str(path))


def _check_size(documents: list[Any], origin: str) -> None:
    """Aliases let a small file stand for a huge or an endless one."""
    waiting: list[tuple[Any, int]] = [(documents, 0)]
    count = 0
    while waiting:
        value, depth = waiting.pop()
        if depth > MAX_DEPTH:
            raise UserError(f"{origin}: is nested more than {MAX_DEPTH} deep")
        if isinstance(value, dict | list):
            count += len(value)
            if count > MAX_VALUES:
                raise UserError(f"{origin}: holds more than {MAX_VALUES:,} values")
            children = value.values() if isinstance(value, dict) else value
            waiting.extend((child, depth + 1) for child in children)
