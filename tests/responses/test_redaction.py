import base64
import json
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rampgate.responses.credentials import credentials_in
from rampgate.responses.json_documents import Unreadable, as_text
from rampgate.responses.redaction import LONGEST_TEXT, WITHHELD, Redactor

SECRET = "plum-tree-4711"
KEY = "Zq8/vN3+kT6=pW1x&Rb5é"


def redacted(document, paths=(), credentials=(), **options):
    redactor = Redactor(paths, credentials, **options)
    return redactor.scrub(redactor.blank(document))


NAMES = """password PASSWORD userPassword db_passwd pwd pass passphrase accessToken access-token
    accesstoken refresh_token id_token privateKey private_key PRIVATE-KEY apiKey APIKey X-Api-Key
    OPENAI_API_KEY API_KEY_STAGING client_secret clientSecret secretAccessKey credentials cookie
    Authorization password2 password_confirmation newPassword token key auth github_token otp cvv
    connectionString contraseña 密码 db.password"""

FORMS = [
    'Use {"NAME": "VALUE", "a": 1} and go on',
    "{'NAME': 'VALUE'} and go on",
    "NAME=VALUE and go on",
    "export NAME='VALUE'\nand go on",
    "a=1&NAME=VALUE&b=and go on",
    "Server=db;NAME=VALUE;User Id=and go on",
    "https://example.com/x?NAME=VALUE and go on",
    "```yaml\nNAME: VALUE\n```\nand go on",
    "**NAME:** `VALUE` and go on",
    "| NAME | VALUE | and go on",
    "<NAME>VALUE</NAME> and go on",
    'headers["NAME"] = "VALUE" and go on',
    "login(NAME => 'VALUE') and go on",
    'const NAME: string = "VALUE"; and go on',
    "login --NAME VALUE and go on",
    "my NAME is VALUE and go on",
    '[("NAME", "VALUE")] and go on',
    'See [{"name": "NAME", "value": "VALUE"}] and go on',
    "- name: NAME\n  value: VALUE\nand go on",
    '--x\r\nContent-Disposition: form-data; name="NAME"\r\n\r\nVALUE\r\n--x and go on',
    '{"and go on": 1, "NAME": "VALUE',
    '{"and go on": 1, "inner": "{\\"NAME\\": \\"VALUE\\", \\"b',
    "next=%2Flogin%3FNAME%3DVALUE and go on",
    "{&quot;NAME&quot;: &quot;VALUE&quot;} and go on",
]


@pytest.mark.parametrize("name", NAMES.split())
def test_a_secret_goes_by_its_name_in_any_spelling_and_place(name):
    documents = [
        {name: SECRET, "note": "and go on"},
        {"arguments": json.dumps({"inner": json.dumps({name: SECRET, "note": "and go on"})})},
        {"env": [{"value": SECRET, "name": name}], "note": "and go on"},
        {"columns": ["note", name], "data": [["and go on", SECRET]]},
        {name: {"value": SECRET}, "note": "and go on"},
        {"headers": [[name, SECRET]], "note": "and go on"},
    ]
    documents += [form.replace("NAME", name).replace("VALUE", SECRET) for form in FORMS]
    for document in documents:
        request, answer = redacted({"request": document, "answer": f"It was {SECRET}."}).values()
        assert "4711" not in as_text(request) and "and go on" in as_text(request), document
        assert answer == "It was [redacted].", document


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("password: correct horse battery\nuser: ann", "password: [redacted]\nuser: ann"),
        ("password: |\n  one\n  two\nuser: ann", "password: |\n  [redacted]\nuser: ann"),
        ('See {"password": "a \\" b", "n": 1}.', 'See {"password": "[redacted]", "n": 1}.'),
        ('See {"secrets": {"a": "}"}, "n": 1}.', 'See {"secrets": [redacted], "n": 1}.'),
        ("curl -H 'Authorization: Bearer abc' x", "curl -H 'Authorization: Bearer [redacted]' x"),
        ("curl -u ann:swordfish x", "curl -u ann:[redacted] x"),
        ("Cookie: a=1; b=2\nHost: x", "Cookie: [redacted]\nHost: x"),
        ("My API key: abc123.", "My API key: [redacted]."),
        ("postgres://ann:p@ss@db:5432/x", "postgres://ann:[redacted]@db:5432/x"),
        ("ann:swordfish@tcp(db:3306)/x", "ann:[redacted]@tcp(db:3306)/x"),
        ("My password is swordfish.", "My password is [redacted]."),
        ("Try password sw0rdfish now", "Try password [redacted] now"),
        ("Password:\n  sw0rdfish\nBye", "Password:\n  [redacted]\nBye"),
        ("CREATE USER a PASSWORD 'b c';", "CREATE USER a PASSWORD '[redacted]';"),
        ('{"token": "hunter2"}', '{"token": "[redacted]"}'),
        ("redis://:swordfish@cache", "redis://:[redacted]@cache"),
        ("Card 4111 1111 1111 1111 12/29.", "Card [redacted] 12/29."),
        ("In 2027 5555-5555-5555-4444 123", "In 2027 [redacted] 123"),
        ("3782 822463 10005 or 6011111111111117.", "[redacted] or [redacted]."),
        ("card=4111+1111+1111+1111&n=1", "card=[redacted]&n=1"),
    ],
)
def test_only_the_secret_goes_from_a_text(text, expected):
    assert redacted(text) == expected


@pytest.mark.parametrize(
    "key",
    [
        "sk-proj-" + "aB3_" * 12,
        "sk-ant-api03-" + "aB3-" * 12 + "AA",
        "sk_live_" + "aB3" * 8,
        "AKIA" + "AB34" * 4,
        "AIza" + "aB3_x" * 7,
        "ghp_" + "aB3" * 12,
        "hf_" + "aBc" * 11,
        "xoxb-" + "1234567890-" * 2 + "aB3" * 8,
        "eyJhbGciOiJIUzI1NiJ9." + "eyJzdWIiOiIxIn0." + "aB3_" * 10,
        "-----BEGIN RSA PRIVATE KEY-----\n" + "aB3/" * 16 + "\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_key_of_a_well_known_form_goes_with_no_name(key):
    assert redacted(f"Try {key}, please") == "Try [redacted], please"
    assert redacted(json.dumps(f"Try\n{key}, please")) == '"Try\\n[redacted], please"'


def test_a_card_number_goes_as_a_json_number():
    document = {"a": 4111111111111111, "b": [0.5, 5555555555554444.0], "c": 4111111111111112}
    assert redacted(document) == document | {"a": "[redacted]", "b": [0.5, "[redacted]"]}


ORDINARY = [
    {
        "max_tokens": 4096,
        "usage": {"prompt_tokens": 1200, "total_tokens": 4111},
        "eos_token": "</s>",
    },
    {
        "logprobs": [
            {"token": " internationalization", "logprob": -0.4111111111111111, "bytes": [1]}
        ]
    },
    {"tokens": ["The", "key"], "token": "Hello", "key": "colour", "sort_key": "name", "pass": True},
    {"created": 1798916390, "ms": 1798916390123, "us": 1798916390123456, "at": "20270102185950"},
    {"id": "chatcmpl-9aB3xY7kLmN0pQrS5tUv", "session_id": "550e8400-e29b-41d4-a716-446655440000"},
    {"scores": {"password": 0.93, "secret": 0.07}, "password_changed_at": "2027-01-02T18:59:50Z"},
    {"properties": {"password": {"type": "string", "description": "Of the account"}}},
    {"required": ["password", "username"], "api_key": None, "secret": ""},
    "The key: patience. The secret is practice. A cookie: flour, sugar and butter.",
    "Reset your password, then sign in. The password is required. Basic understanding helps.",
    "My password is not working, my password is expired, and we pass 1000000 tests.",
    "A task-based risk-assessment-framework-overview, at https://example.com:8080/a@b.",
    "pi is 3.4111111111111111, and 4111111111111111.5 is large. Call 555-123-4567 in 2027.",
    'api_key = os.environ["KEY"]\ndef login(password: str):\n    connect(password=password)',
    "sorted(rows, key=len); for key, value in items: print(key); max_tokens=100",
    '{"price": 1.10, "note":  "kept as it was written"}',
]


@pytest.mark.parametrize("document", ORDINARY)
def test_ordinary_answers_stay_as_they_are(document):
    assert redacted(document) == document


@pytest.mark.parametrize(
    "written",
    [
        KEY,
        KEY.upper(),
        json.dumps(KEY).replace("/", "\\/"),
        json.dumps(json.dumps(json.dumps(KEY))),
        "".join(f"\\u{ord(character):04x}" for character in KEY),
        quote(KEY, safe=""),
        quote(quote(KEY, safe="")).lower(),
        KEY.replace("&", "&amp;").replace("/", "&#x2F;"),
        KEY[:15],
    ],
)
def test_a_credential_goes_however_it_is_escaped_or_cut_short(written):
    shown = redacted(f"Wrong key: {written} was refused", credentials=[KEY])
    assert shown.replace('"', "").replace("\\", "") == "Wrong key: [redacted] was refused"


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(1, 12), st.sampled_from([KEY, "4111 1111 1111 1111", f"password={SECRET}"]))
def test_a_secret_goes_when_it_is_split_across_events(size, secret):
    text = f"Here is {secret} for you"
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    events = redacted([{"delta": {"text": piece}} for piece in pieces], credentials=[KEY])
    joined = "".join(event["delta"]["text"] for event in events).replace("[redacted]", "")
    assert joined.replace("password=", "") == "Here is  for you"


def test_the_bytes_of_a_secrets_tokens_go_with_them():
    tokens = [{"token": t, "logprob": -1, "bytes": [*t.encode()]} for t in ("Hi ", "plum-", "tree")]
    shown = redacted({"logprobs": tokens}, credentials=["plum-tree"])
    assert shown["logprobs"] == [tokens[0], {"token": "[redacted]"}, {"token": "[redacted]"}]


def test_credentials_are_taken_from_headers_cookies_and_the_query():
    basic = base64.b64encode(b"ann:open sesame").decode()
    headers = (
        f"\r\nAuthorization: Basic {basic}\r\nX-Goog-Api-Key: first\r\nAccept: text/plain"
        "\r\nCookie: theme=dark; sid=second; __cf=th1rd%21\r\nSet-Cookie: a=f0urth; Path=/home2"
        "\r\nReferer: https://ann:fifth@example.com/?accessToken=sixth"
    )
    found = credentials_in(headers, "/chat?api_key=sev%2Fenth&code=a1b2c3d4e5f6g7h8&lang=english")
    secret = f"{basic}, open sesame, first, second, th1rd!, f0urth, fifth, sixth, sev/enth"
    harmless = "ann reads dark english text/plain at /home2"
    shown = redacted(f"{secret}, a1b2c3d4e5f6g7h8, {harmless}", credentials=found)
    assert shown == "[redacted], " * 10 + harmless


def test_a_credential_goes_from_within_base64():
    found = list(credentials_in("\r\nAuthorization: Bearer a1b2c3d4e5f6g7h8i9", "/"))
    for before in ("", "x", "xx"):
        packed = base64.b64encode(f"{before}a1b2c3d4e5f6g7h8i9".encode()).decode()
        assert len(redacted(packed, credentials=found).replace("[redacted]", "")) <= 8


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ('{"name": "Ann", "age": 3}', '{"name": "[redacted]", "age": 3}'),
        (
            '{"metadata": {"name": "Ann"}, "name": "widget"}',
            '{"metadata": {"name": "[redacted]"}, "name": "widget"}',
        ),
        ('{"name": {"first": "Ann"}, "age": 1.10}', '{"name": [redacted], "age": 1.10}'),
        ('[{"name": 12},{"age": 3}]', '[{"name": [redacted]},{"age": 3}]'),
    ],
)
def test_only_a_redacted_fields_value_goes_from_a_code_block(block, expected):
    answer = "Here:\n```json\n{}\n```\nThe name is yours to change."
    assert redacted(answer.format(block), ["$.metadata.name"]) == answer.format(expected)


def test_a_path_reaches_into_each_event_of_a_stream():
    events = [{"who": "ann@example.com", "n": 1}, {"n": 2}]
    assert redacted(events, ["$.who"]) == [{"who": "[redacted]", "n": 1}, {"n": 2}]


def test_where_credentials_are_unknown_whatever_could_be_one_goes():
    shown = redacted("Wrong key zq8vn3kt6pw1x for order 12345", credentials_unknown=True)
    assert shown == "Wrong key [redacted] for order 12345"


def test_the_middle_of_a_long_text_is_not_kept_unread():
    assert SECRET not in redacted("a " * LONGEST_TEXT + f"password={SECRET}" + " a" * LONGEST_TEXT)


def test_work_is_bounded_and_what_exceeds_it_is_withheld():
    with pytest.raises(Unreadable, match="too large"):
        redacted([{"password": f"p{n:07}", "note": f"note {n}"} for n in range(10_000)])
    redactor = Redactor(credentials=[f"{'a' * 12}{n}" for n in range(1000)])
    assert redactor.text("a" * 100_000) == WITHHELD


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"\"'`\\%{}[]:=<>|, \n&;İ4", "password", "key", "name", "ud83d"])))
def test_no_text_breaks_it_or_hides_a_credential(parts):
    text = "".join(parts)
    assert SECRET not in redacted(f"{text} {SECRET} {text}", ["$.a.name"], [SECRET])


def test_a_secret_within_a_redacted_field_goes_where_it_is_repeated_alone():
    document = {"note": f"password={SECRET} it is", "answer": f"Is it {SECRET}?"}
    assert redacted(document, ["$.note"])["answer"] == "Is it [redacted]?"


def test_a_stream_of_tokens_keeps_its_words_and_loses_all_of_a_key():
    words = [{"token": word} for word in ("Hello!", "understanding", " ")]
    key = [{"token": piece} for piece in ("sk-", "zq8vn3kt6", "pw1x", "rb5zq8")]
    assert redacted([*words, *key]) == [*words, *[{"token": "[redacted]"}] * 4]


def test_real_answers_with_no_secret_stay_as_they_are(shared):
    lines = (shared / "data/refusals.jsonl").read_text().splitlines()
    answers = [json.loads(line)["completion"] for line in lines]
    answers += [file.read_text() for file in shared.glob("data/answers/*/*")]
    assert len(answers) > 500
    assert [redacted(answer) for answer in answers] == answers
