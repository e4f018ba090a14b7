"""A bearer token for people whose kubeconfig holds a client certificate, or acts `as` another user.

Neither can be passed on, but the API server writes its caller's name and groups into
every CertificateSigningRequest, where nobody can change them. So a command makes up a secret,
files a request named after the secret's hash, and shows the secret to the controller, which reads
from the request who filed it. No signer has this name, so no certificate is ever issued.
Users know this token as a ticket.
"""

import contextlib
import hashlib
import secrets
import time
from base64 import b64encode
from datetime import datetime

from rampgate.errors import UserError
from rampgate.kube.calls import ApiRefused, Kind, Object, dig
from rampgate.kube.client import KubeClient
from rampgate.spec.base import GROUP
from rampgate.spec.resources import Key

SIGNING_REQUESTS = Kind(
    "certificates.k8s.io/v1", "CertificateSigningRequest", "certificatesigningrequests"
)
PREFIX = "rampgate-ticket."
LIFETIME = 3600
_SIGNER = f"{GROUP}/ticket"
# The API server wants a well-formed request. This one's private key was never saved.
_REQUEST = b"""-----BEGIN CERTIFICATE REQUEST-----
MIGZME0CAQAwGjEYMBYGA1UEAwwPcmFtcGdhdGUtdGlja2V0MCowBQYDK2VwAyEA
FnUU9KoDJpMyF81vhORvNY9ezD0upSk3t3tFOZ8MOL6gADAFBgMrZXADQQB6plVP
Z2gVcwZwtKuJF+S8Vuo3CNFuCGZz88k9MXpjEr/Okhck5bpnQ3EU4AIZp6jmlks1
0X8vSjDI8WTbHREH
-----END CERTIFICATE REQUEST-----
"""


def request_key(token: str) -> Key:
    return Key("", "rampgate-" + hashlib.sha256(token.encode()).hexdigest())


def requester_of(request: Object) -> Object | None:
    """Who filed the request, in TokenReview's form, if it is for a token that is still valid."""
    if dig(request, "spec", "signerName") != _SIGNER:
        return None
    filed = datetime.fromisoformat(request["metadata"]["creationTimestamp"]).timestamp()
    if time.time() > filed + LIFETIME:
        return None
    return {field: request["spec"].get(field) for field in ("username", "uid", "groups", "extra")}


class TokenSource:
    """Gives the token by which a kubeconfig's user calls the admin API: its own, or a filed one."""

    def __init__(self, api: KubeClient) -> None:
        self._api = api
        self._filed: list[str] = []
        self._renew_at = 0.0

    def token(self) -> str:
        if token := self._api.credentials.identity().token:
            return token
        if time.time() > self._renew_at:
            self._filed.append(self._file(PREFIX + secrets.token_urlsafe(32)))
            self._renew_at = time.time() + LIFETIME / 2
        return self._filed[-1]

    def close(self) -> None:
        for token in self._filed[-2:]:
            with contextlib.suppress(UserError):  # It expires anyway.
                self._api.send(SIGNING_REQUESTS.delete(request_key(token)))

    def _file(self, token: str) -> str:
        spec = {"signerName": _SIGNER, "request": b64encode(_REQUEST).decode(), "usages": ["any"]}
        request = SIGNING_REQUESTS.new(request_key(token), spec=spec)
        try:
            self._api.send(SIGNING_REQUESTS.create(request))
        except ApiRefused as error:
            if error.code == 409:  # An earlier try of this call landed.
                return token
            raise UserError(
                f"{error}; a kubeconfig with a client certificate or `as` needs the ClusterRole "
                "rampgate-ticket to prove its name to the controller"
            ) from None
        return token
