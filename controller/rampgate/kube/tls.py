"""TLS as a kubeconfig asks for it, in one context that serves every client and proxy."""

import ssl
import tempfile
from typing import Any

from rampgate.errors import UserError


class ClusterTls(ssl.SSLContext):
    """Holds `tls-server-name` itself, since the clients' own setting is lost behind a proxy."""

    server_name = ""

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        return super().wrap_socket(*arguments, **self._named(options))

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return super().wrap_bio(*arguments, **self._named(options))

    def show(self, certificate: bytes) -> None:
        """Use this client certificate and key. OpenSSL reads them only from a file."""
        with tempfile.NamedTemporaryFile() as file:
            file.write(certificate)
            file.flush()
            try:
                self.load_cert_chain(file.name, password="")
            except ssl.SSLError:
                raise UserError(
                    "the kubeconfig's client certificate and key are no pair in unencrypted PEM"
                ) from None

    def _named(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"server_hostname": self.server_name} if self.server_name else options


def trusting(authority: bytes) -> ClusterTls:
    """With no authority, the system's are trusted. As in Go, one need not be a root."""
    context = ClusterTls(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not authority:
        context.load_default_certs()
        return context
    try:
        context.load_verify_locations(cadata=authority.decode("ascii", errors="ignore"))
    except (ssl.SSLError, ValueError):
        raise UserError("the kubeconfig's certificate authority is no certificate in PEM") from None
    return context
