"""A request with a secret in every place, each beside a harmless word, and a search for them."""

import base64
import json
import re
from urllib.parse import quote

# These have no form that gives them away, so only their place can.
ECHOED = ("bearer", "basic", "cookie", "query", "referer", "setcookie", "stable", "candidate")
NAMED = ("body", "nested", "argument", "result", "block", "cut", "pair", "url", "policy")
IN_ANSWERS = ("call", "prose")
SECRETS = {place: f"q{place[::-1]}/{place}7z" for place in (*ECHOED, *NAMED, *IN_ANSWERS, "judge")}
SECRETS |= {
    "path": "qhtap7path7z",
    "url": "qlru7url7z",
    "card": "4111 1111 1111 1111",
    "number": "5555555555554444",
    "provider": "sk-proj-" + "aB3x" * 10,
    "jwt": "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0." + "cD5y" * 10,
    "pem": "MIIE" + "eF7z" * 15,
}
BASIC = base64.b64encode(f"ann:{SECRETS['basic']}".encode()).decode()
HARMLESS = re.compile(r"harmless\.(\w+)")


def beside(place, form="{}"):
    return f"{form.replace('{}', SECRETS[place])} harmless.{place}"


def fields(place, name):
    return {name: SECRETS[place], "note": f"harmless.{place}"}


HEADERS = {
    "authorization": f"Basic {BASIC}",
    "x-api-key": SECRETS["bearer"],
    "cookie": f"theme=dark; login={quote(SECRETS['cookie'], safe='')}",
    "referer": f"https://ann:{quote(SECRETS['referer'], safe='')}@example.com/",
}
TARGET = f"/harmless.path/{SECRETS['path']}/chat/completions?key={quote(SECRETS['query'], safe='')}"
CALL = {"name": "login", "arguments": json.dumps(fields("argument", "passWord"))}
TEXTS = [
    beside("block", '```json\n{"private_key": "{}"}\n```'),
    beside("url", "postgres://ann:{}@db/shop"),
    beside("pem", "-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----"),
    *map(beside, ("card", "provider", "jwt")),
    'harmless.cut {"client-secret": "' + SECRETS["cut"],
]
BODY = {
    "messages": [
        {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": CALL}]},
        {"role": "tool", "content": json.dumps({"text": json.dumps(fields("result", "PWD"))})},
        *({"role": "user", "content": text} for text in TEXTS),
    ],
    "metadata": fields("body", "accessToken") | {"name": SECRETS["policy"], "pwd": SECRETS["path"]},
    "extra": [
        {"deep": [fields("nested", "privateKey")]},
        {"name": "DB_PASSWORD"} | fields("pair", "value"),
        {"amount": int(SECRETS["number"]), "note": "harmless.number"},
    ],
}


def leaks(texts):
    """By each half of a secret, so that escaping or cutting it hides nothing."""
    parts = {part.lower() for secret in (*SECRETS.values(), BASIC) for part in secret.split("/")}
    parts = {part for part in parts if len(part) > 4}
    return {(name, part) for name, text in texts.items() for part in parts if part in text.lower()}
