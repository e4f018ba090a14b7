"""Proxies on loopback: a forward one for HTTP and SOCKS5, and one that sheds load."""

import base64
import select
import socket
import socketserver
import ssl
import threading
from urllib.parse import urlsplit

import httpx

from tests.support.models import ModelServer, Reply

PASSWORD = "p@ss:word"
LOGIN = "me:p%40ss%3Aword"


class ForwardProxy(socketserver.ThreadingTCPServer):
    """It asks for LOGIN, and takes every name for this machine's. So a name under `.test` is
    reached through it and in no other way."""

    daemon_threads = True

    def __init__(self, scheme="http", tls=None):
        super().__init__(("127.0.0.1", 0), _Tunnel)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{scheme}://{LOGIN}@127.0.0.1:{self.server_address[1]}"
        self.speaks_socks = scheme == "socks5"
        self.hosts = []

    def handle_error(self, request, client_address):
        """A client that hangs up is no fault of the test's."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Tunnel(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        host, port, first = self._socks() if self.server.speaks_socks else self._http()
        self.server.hosts.append(host)
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            upstream.sendall(first)
            other = {self.request: upstream, upstream: self.request}
            while True:
                for ready in select.select(list(other), [], [])[0]:
                    if not (data := ready.recv(1 << 16)):
                        return
                    other[ready].sendall(data)

    def _http(self):
        lines = list(iter(lambda: self.rfile.readline() or b"\r\n", b"\r\n"))
        if base64.b64encode(f"me:{PASSWORD}".encode()) not in b"".join(lines):
            self.wfile.write(b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n")
            raise ConnectionError
        method, target, _ = lines[0].decode().split()
        if method == "CONNECT":
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            url = urlsplit(f"//{target}")
            return url.hostname, url.port, b""
        url = urlsplit(target)
        head = b"".join(lines).replace(f"http://{url.netloc}".encode(), b"", 1)
        return url.hostname, url.port, head + b"\r\n"

    def _socks(self):
        def counted():
            return self.rfile.read(self.rfile.read(1)[0])

        self.rfile.read(1)
        counted()
        self.wfile.write(b"\5\2")
        self.rfile.read(1)
        if (counted(), counted()) != (b"me", PASSWORD.encode()):
            self.wfile.write(b"\1\1")
            raise ConnectionError
        self.wfile.write(b"\1\0")
        by_name = self.rfile.read(4)[3] == 3
        host = counted().decode() if by_name else socket.inet_ntoa(self.rfile.read(4))
        port = int.from_bytes(self.rfile.read(2))
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        return host, port, b""


class SheddingProxy(ModelServer):
    """Stands before an API server as `kubectl proxy` does, and first gives the `refusals`, to
    calls of one `method`."""

    def __init__(self, plane):
        super().__init__(self._answer)
        self.method = "GET"
        self.refusals = []

        class Handler(self.RequestHandlerClass):
            def do_POST(handler):
                self._method = handler.command
                super().do_POST()

            do_GET = do_PATCH = do_POST

        self.RequestHandlerClass = Handler
        self._api = httpx.Client(
            base_url=f"https://127.0.0.1:{plane.port}",
            headers={"authorization": f"Bearer {plane.token}"},
            verify=ssl.create_default_context(cafile=plane.folder / "ca.pem"),
        )

    def _answer(self, request):
        if self.refusals and self._method == self.method:
            return self.refusals.pop(0)
        headers = {"content-type": request.headers.get("content-type", "application/json")}
        answer = self._api.request(
            self._method, request.path, content=request.body, headers=headers
        )
        return Reply(answer.content, answer.status_code)
