"""What backends are told of clients, and how the addresses in their answers lead back."""

from urllib.parse import urljoin, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rampgate.router.exchange import HttpError, header
from rampgate.router.http1.parse import json_post, parse_request
from rampgate.router.redirects import Redirects, backend_path
from rampgate.spec.backend import Backend
from tests.support.processes import eventually
from tests.support.router import SHADOW
from tests.support.sockets import post, response

GATEWAY = (
    "x-forwarded-for: 203.0.113.7\r\nX-FORWARDED-HOST: api.example\r\nX-Forwarded-Proto: https\r\n"
)


def forwarded(request):
    return [
        [value.decode() for name, value in request.head.headers if name == b"x-forwarded-" + kind]
        for kind in (b"for", b"host", b"proto")
    ]


@pytest.mark.parametrize(
    ("extra", "told"),
    [
        ("", [["127.0.0.1"], ["router"], ["http"]]),
        (GATEWAY, [["203.0.113.7, 127.0.0.1"], ["api.example"], ["https"]]),
        ("X-Forwarded-Proto: https\r\n", [["127.0.0.1"], ["router"], ["https"]]),
        ("X-Forwarded-For:\r\n", [["127.0.0.1"], ["router"], ["http"]]),
        (
            "X-Forwarded-For: a\r\nAccept: */*\r\nX-Forwarded-For: b\r\n",
            [["a", "b, 127.0.0.1"], ["router"], ["http"]],
        ),
    ],
)
def test_both_arms_are_told_of_the_client(router, extra, told):
    router.route(SHADOW)
    router.post(extra=extra)
    assert forwarded(router.stable.requests[0]) == told
    assert forwarded(eventually(lambda: router.candidate.requests)[0]) == told


def test_a_request_with_no_host_is_given_none(router):
    router.connect().ask(b"GET / HTTP/1.0\r\n\r\n")
    assert forwarded(router.stable.requests[0]) == [["127.0.0.1"], [], ["http"]]


def test_a_backends_own_forwarded_header_replaces_the_routers(router):
    router.route(stable={"headers": {"X-Forwarded-Proto": "https"}})
    router.post(None)
    assert forwarded(router.stable.requests[0])[2] == ["https"]


KEYED = {"headers": {"authorization": {"env": "KEY"}}}


@pytest.mark.parametrize(
    ("backend", "is_told"),
    [({"trusted": False}, False), (KEYED, False), (KEYED | {"forwardCredentials": True}, True)],
)
def test_a_third_party_learns_no_address_and_no_name(router, monkeypatch, backend, is_told):
    monkeypatch.setenv("KEY", "key")
    router.route(stable=backend)
    names = (
        "Forwarded X-Real-IP True-Client-IP CF-Connecting-IP X-Envoy-External-Address Via Referer "
        "X-Original-Forwarded-For X-Forwarded-Server X-Auth-Request-Email X-Azure-ClientIP"
    )
    extra = GATEWAY + "".join(f"{name}: private\r\n" for name in names.split())
    router.post(None, extra=extra + "Viable: 1\r\nAccept: forwarded\r\n")
    seen = router.stable.requests[0]
    assert {"viable", "accept", "x-rampgate-via"} <= seen.headers.keys()
    assert list(seen.headers.values()).count("private") == (11 if is_told else 0)
    assert any(forwarded(seen)) == is_told


def test_a_redirect_leads_back_through_the_router(router):
    router.route(stable={"url": router.stable.url + "/base"})
    there = f"Location: {router.stable.url}/base/predict?a=1\r\n"
    router.stable.always(response(b"", 307, there + "Set-Cookie: a=b; Path=/base/predict\r\n"))
    got = router.post(None, path="/predict/")
    assert got.headers["location"] == "/predict?a=1"
    assert got.headers["set-cookie"] == "a=b; Path=/predict"


def rewritten(name, value, url="http://model.ns.svc:80", path=None, asked="/predict/", **more):
    backend = Backend(name="v1", url=url, path=path)
    request = parse_request(post(path=asked, body=b"", extra=more.get("extra", "")))
    host = more.get("host", urlsplit(url).netloc).encode()
    redirects = Redirects(backend, urlsplit(url), host, request)
    return header(redirects.applied_to(f"\r\nA: b\r\n{name}: {value}".encode()), name)


MODELS = {"path": {"/v1/models/a": "/v1/models/b"}, "asked": "/v1/models/a/"}
BASE = {"url": "http://model/base"}


@pytest.mark.parametrize("name", ["Location", "content-LOCATION"])
@pytest.mark.parametrize(
    ("there", "setup", "here"),
    [
        ("http://model.ns.svc:80/predict?a=/b#c", {}, "/predict?a=/b#c"),
        ("HTTP://Model.NS.svc./Predict", {}, "/Predict"),
        ("//model.ns.svc/predict", {}, "/predict"),
        ("http://model.ns.svc?a", {}, "/?a"),
        ("https://model.ns.svc:80/predict", {"extra": GATEWAY}, "/predict"),
        ("https://model.ns.svc/predict", {"extra": GATEWAY}, "/predict"),
        ("https://api.example:443/a", {"url": "https://api.example"}, "/a"),
        ("http://api.example/a", {"url": "https://api.example"}, "/a"),
        ("http://[::1]:8000/a", {"url": "http://[::1]:8000"}, "/a"),
        ("http://virtual.example/a", {"host": "virtual.example"}, "/a"),
        ("http://model/base/a", BASE, "/a"),
        ("/base", BASE, "/"),
        ("/base/more/a", BASE | {"path": "/more"}, "/a"),
        ("http://router/base/a", BASE, "http://router/a"),
        ("https://api.example/base/a", BASE | {"extra": GATEWAY}, "https://api.example/a"),
        ("/v1/models/b:predict", MODELS, "/v1/models/a:predict"),
        ("/predict", {"path": {"/api": "/"}, "asked": "/api/predict/"}, "/api/predict"),
        ("/predict", {"path": {"/api": "/"}}, "/predict"),
        ("/v2/predict", {"path": {"/": "/v2"}}, "/predict"),
        ("http://model.ns.svc//evil.example/", {}, "/.//evil.example/"),
        ("/base/\\evil.example/", BASE, "/./\\evil.example/"),
    ],
)
def test_an_address_at_the_backend_becomes_one_at_the_router(name, there, setup, here):
    assert rewritten(name, there, **setup) == here


@pytest.mark.parametrize(
    ("there", "setup"),
    [
        ("https://login.example/base/a?next=http://model/base", BASE),
        ("http://model.ns.svc:8080/predict", {}),
        ("https://model.ns.svc/predict", {}),
        ("http://model.ns.svc.example/predict", {}),
        ("http://model.ns.svc@elsewhere.example/", {}),
        ("http://model/basement", BASE),
        ("next?page=2", BASE),
        ("mailto:a@model", {}),
        ("http://[broken/a", {}),
        ("", {}),
    ],
)
def test_an_address_elsewhere_is_left_alone(there, setup):
    assert rewritten("Location", there, **setup) == there


@pytest.mark.parametrize(
    ("name", "there", "here"),
    [
        ("Refresh", "5; URL='http://model.corp/base/a'", "5; URL='/a'"),
        ("Refresh", "0;url=/base/a", "0;url=/a"),
        ("Refresh", "5", "5"),
        ("Set-Cookie", "a=b; DOMAIN=.Model.corp; path=/base; Secure", "a=b; path=/; Secure"),
        ("Set-Cookie", "a=b; Domain=corp; Path=/base/x", "a=b; Path=/x"),
        ("Set-Cookie", "path=/base; Domain=other.example", "path=/base; Domain=other.example"),
        ("Set-Cookie", "__Host-a=b; Path=/", "__Host-a=b; Path=/"),
    ],
)
def test_refreshes_and_cookies_lead_back_too(name, there, here):
    assert rewritten(name, there, url="http://model.corp/base") == here


def test_a_cookie_keeps_a_domain_that_the_client_shares_and_covers_what_it_covered():
    cookie = "a=b; Domain=example; Path=/one"
    setup = {"url": "http://model.example/one/two", "extra": GATEWAY}
    assert rewritten("Set-Cookie", cookie, **setup) == "a=b; Domain=example; Path=/"


PATHS = st.lists(st.sampled_from(["a", "b", "ab"]), max_size=3).map(lambda s: "/" + "/".join(s))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.none() | PATHS | st.dictionaries(PATHS, PATHS, max_size=3), PATHS, PATHS)
def test_following_a_redirect_reaches_what_the_backend_named(path, asked, wanted):
    backend = Backend(name="v1", url="http://model/base", path=path)
    there = backend_path(backend, wanted.encode()).decode()
    here = rewritten("Location", f"http://model/base{there}", backend.url, path, asked)
    followed = urlsplit(urljoin("http://router/", here))
    assert followed.netloc == "router"
    assert backend_path(backend, followed.path.encode()).decode() in (there, there + "/")


@pytest.mark.parametrize("path", ["/a HTTP/1.1\r\nX-Injected: 1\r\nX: ", "/a\nb", "/a\rb", "/a b"])
def test_a_preflight_cases_path_cannot_add_a_header(path):
    with pytest.raises(HttpError):
        json_post(path, b"{}")
