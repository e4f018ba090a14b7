"""The credentials in an exchange's headers and query."""

import base64
import re
from collections.abc import Iterator
from urllib.parse import unquote, unquote_plus

from rampgate.responses.secret_names import Secrecy, could_be_password, is_opaque, secrecy_of
from rampgate.responses.secret_patterns import secrets_in
from rampgate.spec.backend import CREDENTIAL_HEADER

_PARTS = re.compile(r"""[\s,;:="]+""")
_LONG = 16


def credentials_in(headers: str, target: str) -> Iterator[str]:
    """Each with the parts and forms of it that an answer might repeat."""
    for line in headers.split("\r\n"):
        name, _, value = (part.strip() for part in line.partition(":"))
        if name.lower() == "cookie":
            yield from _cookies(value.split(";"))
        elif name.lower() == "set-cookie":
            yield from _cookies(value.split(";")[:1])
        elif _names_a_credential(name):
            yield from _forms(value)
        else:  # A Referer may have a password, or a query.
            yield from (unquote(value[start:end]) for start, end in secrets_in(value))
    for pair in target.partition("?")[2].split("&"):
        name, _, value = pair.partition("=")
        # A gateway may give its key any name.
        looks_like_one = len(value) >= _LONG and could_be_password(value) and is_opaque(value)
        if _names_a_credential(unquote_plus(name)) or (looks_like_one and name[-2:] != "id"):
            yield from (*_forms(unquote(value)), unquote_plus(value))


def _names_a_credential(name: str) -> bool:
    return secrecy_of(name) is not Secrecy.NONE or CREDENTIAL_HEADER.search(name) is not None


def _cookies(pairs: list[str]) -> Iterator[str]:
    """All but the likes of `theme=dark`, which would take a word out of every answer."""
    for pair in pairs:
        name, _, value = (part.strip('" ') for part in pair.partition("="))
        is_session = "sess" in name.lower() or _names_a_credential(name)
        if is_session or could_be_password(value) or is_opaque(value):
            yield from _forms(unquote(value))


def _forms(value: str) -> Iterator[str]:
    """`value` may begin with a scheme, such as Bearer."""
    token = value.partition(" ")[2].strip() or value
    yield token
    if " " not in token:
        yield from _in_base64(token)
        yield from _basic_password(token)
    yield from filter(is_opaque, _PARTS.split(value))


def _in_base64(token: str) -> Iterator[str]:
    """The whole groups, for each of the three places in a group at which it may begin."""
    for skipped in range(3) if len(token) >= _LONG else ():
        data = token.encode(errors="replace")[skipped:]
        yield base64.b64encode(data[: len(data) // 3 * 3]).decode()


def _basic_password(token: str) -> Iterator[str]:
    """Some services take their key as the user's name."""
    try:
        decoded = base64.b64decode(token + "==", validate=False)
    except ValueError:
        return
    user, colon, password = decoded.decode(errors="replace").partition(":")
    if colon and user.isascii() and user.isprintable():
        yield password
        yield decoded.partition(b":")[2].decode("latin-1")
        if is_opaque(user) or not password:
            yield user
