"""Finds secrets in text that need not parse: prose, code, URLs, and JSON that is cut short.

Every pattern takes linear time: its repeats are bounded, or cannot begin again inside themselves.
"""

import re
from collections.abc import Callable, Iterator

from rampgate.responses.secret_names import (
    BLANK,
    LONGEST_NAME,
    NO_SECRETS,
    Secrecy,
    could_be_password,
    is_opaque,
    is_secret,
    secrecy_of,
)

Span = tuple[int, int]

_LONGEST_HARMLESS = 256
"""A longer word after a secret's name goes untested, so that it is read only once."""

_KEY_FORMS = re.compile(
    r"""(?<![a-z0-9])(?:
        (?: sk- | [sr]k_(?:live|test)_ | whsec_         # OpenAI, Anthropic and their like; Stripe
          | gh[pousr]_ | github_pat_ | glpat- | xox[a-z]- | xapp- | ya29\. | gocspx- | pypi-ag
        ) [\w.-]{15,}[\w-]
      | (?:hf_|gsk_|xai-|r8_|pplx-|npm_|dapi|tvly-|fw_|csk-|dop_v1_|shpat_) [a-z0-9]{24,}
      | (?:nvapi-|aiza|pcsk_|lsv2_|hvs\.) [\w-]{30,}
      | a[ks]ia[a-z0-9]{16}(?![a-z0-9])                 # AWS
      | sg\.[\w-]{22}\.[\w-]{43}                        # SendGrid
      | (?<![_-])eyj[\w-]{10,}+(?:\.[\w-]*+){0,4}       # A JWT, whole or cut short
      | (?<=hooks\.slack\.com/)services/[\w/]+
    )""",
    re.VERBOSE | re.ASCII,
)
_KEY_BLOCK = re.compile(
    r"-----begin [a-z0-9 ]{0,32}private key[a-z ]{0,8}-----"
    r"(?:[^-]++|-(?!----))*+(?:-----end [a-z0-9 ]{0,64}-----)?"
)
_USER_INFO = re.compile(r"://(?:[^\s/:@\"'<>]*+:([^\s/\"<>]{1,512})|([^\s/:@\"'<>]{12,}+))@")
_GO_DSN = re.compile(r":([^\s:]{1,128})@tcp\(")
_AFTER_SCHEME = re.compile(r"\b(?:bearer|basic) ++([\w+/=.~-]++)", re.ASCII)
_CURL_USER = re.compile(r" (?:-u|--user)[ =][\"']?[^\s:]{0,128}+:([^\s\"']++)")
_CARD = re.compile(
    r"[2-6](?<![0-9a-z].)(?<![0-9]\..)"
    r"(?=([0-9]{12,18}+|[0-9]{3}(?:[ +\xa0\u2009\u202f\u2010-\u2015-]{1,3}[0-9]{1,6}+){2,4})"
    r"(?![a-z0-9]))"
)
_ISSUED = re.compile(
    r"4.{12}(?:...){0,2}|(?:5[1-5]|2[2-7]).{14}|3[47].{13}|3[0689].{12,14}|(?:35|5[06-8]|6.).{14,17}"
)
_DIGITS = re.compile("[0-9]+")
_FRACTION = re.compile(r"\.0*+[1-9]")
_ANY_WORD = re.compile(r"[\w+/=-]{12,}+", re.ASCII)

_QUALIFIER = (
    "(?i:(?:api|access|secret|private|auth|refresh|card|security|connection|identified)[ ]"
    "(?=key|token|number|code|string|by))"
)
_ASSIGNMENT = re.compile(
    rf"(?<![\w-])((?:{_QUALIFIER})?[\w-]++)"
    r"""["'`]?\]?\**+ (?: :\ \w++(?=\ =) )?             # What closes the name, or its type
    (   \s{0,8}+ (?: => | := | [:\uff1a] | =(?!=) )
      | >                                               # An element
      | \ is:?(?=\ ) | \ ?\| | ,(?=\ ?["'])             # Prose, a table's row, a tuple
      | \ (?=["']|[^\s\d]{0,32}+\d)
    ) (?:\*\*)? [ \t]*+""",
    re.VERBOSE,
)
_FLAG = re.compile(r"(?<![\w-])(--[\w.-]{1,64}+) (?!-)")
_NAME_FIELD = (
    rf"""\b(?:name|key|field|header)["']?\s*+[:=]\s*+["']?([\w .-]{{1,{LONGEST_NAME}}}+)"""
)
_PAIR = re.compile(
    _NAME_FIELD + r"""(?:"\r\n\r\n|["']?[\s,]++["']?value["']?\s*+[:=]\s*+)""", re.IGNORECASE
)
"""A name and a value as two fields, or as a part of a multipart form."""
_STRING = r""""(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|`[^`\n]*+`?|“[^“”\n]*+”?"""
_QUOTED = re.compile(rf"\s*+({_STRING})")
_BRACKETS = re.compile(rf"{_STRING}|[][{{}}]")
_OPENING = re.compile(r"\s*+([\[{])")
_BLOCK_SCALAR = re.compile(r"[|>][+-]?\n( +)[^\n]*+(?:\n\1[^\n]*+)*+")
_BARE = re.compile(
    r"""(?i:(?:bearer|basic|token) )?((?:[^\s"'`<&;,\\]++|[&;,](?![\w -]{1,32}+=)|\\[^n"'])++)"""
)
_LINE = re.compile(r"""(?:[^\r\n\\"']|\\[^n])*+""")
_ELEMENT = re.compile(r"[^<>]*+")
_PROSE_SIGNS = ("", ",", "|", "is", "is:")
_CODE = re.compile(
    r"""[a-z_][A-Za-z_.]*+(?:[(\[]["')]|\([a-z_.]++[),])|process\.env\.|\$[{(]|\$[A-Z_]++\b|\{\{"""
)
"""A call or a variable, which only says where the secret is."""
_NEXT_LINE = re.compile(r"\n\s*+([^\s:]++)(?![^\n])")
_COMPLAINT = re.compile(
    r"(?:not?|too|very|still|the|an?|in|on|wrong|incorrect|invalid|correct|weak|strong|lost)\b"
    r"|[a-z]+(?:ed|ing|ly)\b"
)
_SCHEMA = re.compile(r"""\{\s*+["'](?:type|description|title)["']""")
_EVERYDAY_NAME = re.compile(r"secrets?|cookies?|credentials?|authori[sz]ation|pass|bearer", re.I)
_WORD = re.compile(r"[^\W\d_][a-zß-ÿ-]*")


def lowered(text: str) -> str:
    """Of the same length. Only the dotted capital I lowers to two characters."""
    return text.replace("İ", "i").lower()


def secrets_in(text: str) -> Iterator[Span]:
    """Where a secret is known by its form, or by the name before it."""
    lower = lowered(text)
    for pattern in (_KEY_BLOCK, _KEY_FORMS):
        yield from (found.span() for found in pattern.finditer(lower))
    for pattern in (_USER_INFO, _GO_DSN, _CURL_USER):
        yield from (found.span(found.lastindex or 0) for found in pattern.finditer(lower))
    for found in _AFTER_SCHEME.finditer(lower):
        token = text[slice(*found.span(1))].rstrip(".")
        if not re.fullmatch("[A-Z]?[a-z/-]*", token) and is_opaque(token):
            yield found.start(1), found.start(1) + len(token)
    yield from _cards(lower)
    yield from _values(text, _ASSIGNMENT, _assigned)
    for pattern in (_PAIR, _FLAG):
        yield from _values(text, pattern, _named)


def fields_in(text: str, names: re.Pattern[str]) -> Iterator[Span]:
    """The value after each match, which is a quoted name and its colon."""

    def value(text: str, found: re.Match[str]) -> Span | None:
        return _enclosed(text, found.end()) or _bare(text, found.end())

    return _values(text, names, value)


def opaque_words_in(text: str) -> Iterator[Span]:
    """Whatever could be a credential: the long words that mix letters and digits."""
    for found in _ANY_WORD.finditer(text):
        if _DIGITS.search(found[0]) and found[0].lower() != found[0].upper():
            yield found.span()


def is_card_number(digits: str) -> bool:
    """It has an issuer's prefix and length, which times and most ids lack, and Luhn's check."""
    if not _ISSUED.fullmatch(digits):
        return False
    doubled = (sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (sum(map(int, digits[::-2])) + sum(doubled)) % 10 == 0


def _cards(text: str) -> Iterator[Span]:
    """The groups of digits that follow a card's may be its expiry date or its code."""
    for found in _CARD.finditer(text):
        digits = ""
        for group in _DIGITS.finditer(text, found.start(), found.end(1)):
            digits += group[0]
            if is_card_number(digits) and not _FRACTION.match(text, group.end()):
                yield found.start(), group.end()
            if len(group[0]) < 4:
                break


def _values(
    text: str, names: re.Pattern[str], value: Callable[[str, re.Match[str]], Span | None]
) -> Iterator[Span]:
    """The search goes on after a value, so that no part of the text is read as two."""
    position = 0
    while found := names.search(text, position):
        span = value(text, found)
        position = max(found.end(), span[1] if span else 0)
        if span and text[slice(*span)].lower() not in NO_SECRETS:
            yield span


def _named(text: str, found: re.Match[str]) -> Span | None:
    secrecy = secrecy_of(found[1])
    if secrecy is Secrecy.NONE:
        return None
    span = _quoted(text, found.end()) or _bare(text, found.end())
    return span if span and (_is_long(span) or is_secret(text[slice(*span)], secrecy)) else None


def _assigned(text: str, found: re.Match[str]) -> Span | None:
    """Prose has `password:` and `the secret is` too, so less syntax asks more of the value."""
    name, sign, start = found[1], found[2].strip(), found.end()
    secrecy = secrecy_of(name)
    if secrecy is Secrecy.NONE or _SCHEMA.match(text, start) or text.startswith(BLANK, start):
        return None
    if sign == ">":
        element = _ELEMENT.match(text, start)
        is_closed = element and text.startswith("</", element.end())
        return element.span() if element and is_closed and is_secret(element[0], secrecy) else None
    is_stated = secrecy is Secrecy.ALWAYS and sign not in _PROSE_SIGNS
    if is_stated and (block := _BLOCK_SCALAR.match(text, start)):
        return block.end(1), block.end()
    if is_stated and (enclosed := _enclosed(text, start)):
        return enclosed
    if is_stated and (below := _NEXT_LINE.match(text, start)):
        return below.span(1) if could_be_password(below[1]) else None
    quoted = _quoted(text, start)
    span = quoted or _bare(text, start)
    if span is None or (not quoted and _is_long(span)):
        return span
    if _CODE.match(text, span[0]):
        return None
    if is_stated:
        return _unquoted(text, found, span)
    value = text[slice(*span)]
    if secrecy is Secrecy.ALWAYS:
        return span if _is_told(text, found, span, quoted is not None) else None
    if sign in _PROSE_SIGNS or (sign == ":" and not quoted and text.startswith(" ", span[1])):
        return span if is_opaque(value) and could_be_password(value) else None
    return span if is_secret(value, secrecy) else None


def _is_told(text: str, found: re.Match[str], span: Span, is_quoted: bool) -> bool:
    """Whether prose gives the secret, as `my password is swordfish.` does."""
    name, sign, value = found[1], found[2].strip(), text[slice(*span)]
    if _EVERYDAY_NAME.fullmatch(name):
        return bool(sign) and could_be_password(value)
    if is_quoted and (sign.startswith("is") or (name.isupper() and not sign)):
        return True
    is_own = sign == "is:" or (sign == "is" and text.endswith(("my ", "My "), 0, found.start()))
    return could_be_password(value) or (is_own and not _COMPLAINT.match(value))


def _unquoted(text: str, found: re.Match[str], word: Span) -> Span | None:
    """A header's or a YAML key's value runs to the end of its line, and any other to a space."""
    name, value = found[1], text[slice(*word)]
    if value.lower() in NO_SECRETS or value.rpartition(".")[2] == name:
        return None
    if found[2].strip() != ":":
        return word
    is_word = _WORD.fullmatch(value) and word[0] == found.end()
    if is_word and _EVERYDAY_NAME.fullmatch(name):
        return word if text[word[1] : word[1] + 1] in ("", "\n") else None
    opens_line = not text[max(found.start() - 32, 0) : found.start()].rpartition("\n")[2].strip()
    if name.lower().endswith("cookie") or (opens_line and is_word):
        line = _LINE.match(text, word[0])
        return line.span() if line else word
    return word


def _is_long(span: Span) -> bool:
    return span[1] - span[0] > _LONGEST_HARMLESS


def _quoted(text: str, start: int) -> Span | None:
    """Within the quotes. A string that is cut short ends with its line."""
    found = _QUOTED.match(text, start)
    if found is None:
        return None
    is_closed = len(found[1]) > 1 and found[1][-1] in (found[1][0], "”")
    return found.start(1) + 1, found.end() - is_closed


def _enclosed(text: str, start: int) -> Span | None:
    """A string, an object or a list. One that never closes runs to the end of the text."""
    opening = _OPENING.match(text, start)
    if opening is None:
        return _quoted(text, start)
    depth = 0
    for found in _BRACKETS.finditer(text, opening.start(1)):
        depth += (found[0] in "[{") - (found[0] in "]}")
        if not depth:
            return opening.start(1), found.end()
    return opening.start(1), len(text)


def _bare(text: str, start: int) -> Span | None:
    """A value with no quotes, less the punctuation that follows it."""
    found = _BARE.match(text, start)
    return found and (found.start(1), found.start(1) + len(found[1].rstrip(".,;:|)[]{}")))
