"""TLS as a kubeconfig asks for it, in one context that serves every client and proxy."""

import ssl
from typing import Any

from rampgate.errors import UserError


class _NamedContext(ssl.SSLContext):
    """Holds `tls-server-name` itself, since each client has its own way, or none, to take it."""

    server_name: str | None = None

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        return super().wrap_socket(*arguments, **self._named(options))

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return super().wrap_bio(*arguments, **self._named(options))

    def _named(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"server_hostname": self.server_name} if self.server_name else options


def tls_context(configuration: Any) -> ssl.SSLContext:
    """From the Kubernetes library's configuration."""
    context = _NamedContext(ssl.PROTOCOL_TLS_CLIENT)
    context.server_name = configuration.tls_server_name
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As in Go, an authority may be no root.
    try:
        if not configuration.verify_ssl:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif configuration.ssl_ca_cert:
            context.load_verify_locations(configuration.ssl_ca_cert)
        elif configuration.host.startswith("https"):
            context.load_default_certs()
        if configuration.cert_file:
            context.load_cert_chain(configuration.cert_file, configuration.key_file, password="")
    except OSError as error:
        raise UserError(
            "the kubeconfig's authority, or its client certificate and key, are not valid and "
            f"unencrypted PEM: {error}"
        ) from None
    return context
