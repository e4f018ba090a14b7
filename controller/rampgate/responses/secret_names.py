"""Which names of fields, headers and parameters stand for a secret, however they are spelt."""

import re
from enum import IntEnum, auto
from functools import lru_cache
from itertools import accumulate


class Secrecy(IntEnum):
    NONE = auto()
    IF_OPAQUE = auto()
    """`key` has everyday meanings, so the value must look made up too."""
    IF_NO_WORD = auto()
    """A `token` may be a piece of a model's text."""
    ALWAYS = auto()


BLANK = "[redacted]"
LONGEST_NAME = 64
NO_SECRETS = frozenset(
    {"", "true", "false", "null", "none", "nil", "undefined", "str", "string", "required"}
    | {"optional", "empty", "dummy", "unused", "yes", "no", "bearer", "basic", BLANK}
)
"""What stands where a secret could, and is none."""

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+")
_SUFFIX = (
    "(?:value|val|string|str|text|plain(?:text)?|raw|hash|hex|base|b|pem|json|data|header"
    "|confirm(?:ation)?|again|new|old|prod|dev|test|live)?"
)
_ALWAYS = re.compile(
    "(?:passw(?:or)?ds?|pass(?:phrase|code|key)|pwd|secrets?|credentials?|creds"
    "|authori[sz]ation|cookies?|jwt|bearer|mnemonic|(?:seed|recovery)phrase"
    "|(?:api|access|secret|priv|private|auth|signing|encryption|master|license|subscription"
    "|account|client|app|application|ssh|session|service|admin|consumer|functions)keys?"
    "|(?:api|access|refresh|auth|session|security|bearer|bot|private|secret|csrf|xsrf)token"
    "|identifiedby|jsessionid|sessid|connectionstring|cardn(?:umber|um|o)|ccnum(?:ber)?|cvv|cvc|securitycode"
    f"|passwort|kennwort|contrase[nñ]a|motdepasse|senha|пароль|密码|パスワード){_SUFFIX}$"
)
_ALWAYS_AS_LAST_WORD = frozenset({"pw", "otp", "totp", "dsn"})
_OPAQUE_LAST_WORDS = frozenset(
    {"key", "keys", "tokens", "sig", "signature", "assertion", "session", "sid", "pat"}
)
_HARMLESS_QUALIFIERS = frozenset(
    {"bos", "eos", "pad", "unk", "sep", "cls", "mask", "stop", "first", "last", "next", "page"}
    | {"per", "output", "input", "special", "primary", "foreign", "sort", "partition", "cache"}
    | {"idempotency", "public", "object", "row", "issue", "project", "function", "method"}
    | {"max", "min", "num", "total"}
)
_DESCRIBING_LAST_WORDS = frozenset(
    {"id", "name", "type", "at", "time", "date", "expires", "expiry", "url", "uri", "file", "path"}
)
_NO_LETTER = re.compile(r"[\d!@#$%^&]")
_NO_WORD = re.compile(r"(?=.{6})[A-Za-z]++[\d_-][\w-]*+", re.ASCII)
_MADE_UP = re.compile(r"[\w+/=.~:|!@#$%^&*-]{8,}", re.ASCII)
_NUMBERED_WORD = re.compile(r"[A-Za-z_.-]+\d{0,2}|[\d.:-]{,15}")


def secrecy_of(name: str) -> Secrecy:
    return _secrecy(name[-LONGEST_NAME:])


@lru_cache(4096)
def _secrecy(name: str) -> Secrecy:
    words = [word.lower() for word in _WORDS.findall(name)]
    if not words:
        return Secrecy.NONE
    *qualifiers, last = words
    if _ALWAYS.search("".join(words)) or last in _ALWAYS_AS_LAST_WORD:
        return Secrecy.ALWAYS
    if qualifiers and qualifiers[-1] in _HARMLESS_QUALIFIERS:
        return Secrecy.NONE
    if (qualifiers and last in ("key", "token", "auth")) or last == "pass":
        return Secrecy.ALWAYS
    if last.endswith("token") or last == "auth":
        return Secrecy.IF_NO_WORD
    if last in _OPAQUE_LAST_WORDS:
        return Secrecy.IF_OPAQUE
    # As in API_KEY_STAGING, and unlike password_changed_at.
    if last not in _DESCRIBING_LAST_WORDS and any(map(_ALWAYS.search, accumulate(qualifiers))):
        return Secrecy.IF_OPAQUE
    return Secrecy.NONE


def is_secret(value: str, secrecy: Secrecy) -> bool:
    """Under a name of this secrecy."""
    if secrecy is Secrecy.IF_OPAQUE:
        return is_opaque(value)
    if secrecy is Secrecy.IF_NO_WORD:
        return is_opaque(value) or _NO_WORD.fullmatch(value) is not None
    return secrecy is Secrecy.ALWAYS and value.strip().lower() not in NO_SECRETS


def could_be_password(value: str) -> bool:
    """Whether it is one word that no language has."""
    return len(value) >= 6 and " " not in value and _NO_LETTER.search(value) is not None


def is_opaque(value: str) -> bool:
    """Whether it looks made up, and not like a word, an identifier or a number."""
    if not _MADE_UP.fullmatch(value):
        return False
    return len(value) >= 16 or not _NUMBERED_WORD.fullmatch(value)
