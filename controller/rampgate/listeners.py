"""Opening a port."""

import os
import socket

from rampgate.errors import UserError

ACCEPT_QUEUE = 4096


def listen(address: tuple[str, int]) -> socket.socket:
    """The host `::` means every address: of both families, or of IPv4 where there is no IPv6."""
    host, port = address
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=ACCEPT_QUEUE, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError, OverflowError) as error:
        code = getattr(error, "errno", None) or 0
        cause = os.strerror(code).lower() if code > 0 else error
        place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        raise UserError(f"cannot listen on {place}: {cause}; give another address") from None
