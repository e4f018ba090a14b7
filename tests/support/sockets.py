"""Clients and backends on real sockets. They parse with h11, which shares nothing with llhttp."""

import contextlib
import json
import socket
import struct
import threading
from dataclasses import dataclass, field

import h11

PATIENCE = 30


@dataclass
class Message:
    head: object
    body: bytes = b""
    trailers: list = field(default_factory=list)
    interim: list = field(default_factory=list)

    @property
    def headers(self):
        return {name.decode(): value.decode("latin-1") for name, value in self.head.headers}

    @property
    def status(self):
        return self.head.status_code

    @property
    def json(self):
        return json.loads(self.body)


class Peer:
    """One end of a connection. It writes raw bytes, and reads whole messages or single events."""

    def __init__(self, sock, role):
        self.socket, self._role = sock, role
        sock.settimeout(PATIENCE)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._parser = h11.Connection(role)

    def send(self, data):
        self.socket.sendall(data)

    def event(self):
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            self._parser.receive_data(self.socket.recv(1 << 16))
        return event

    def begin(self, method="POST"):
        """The next message's head. None if the connection closed first."""
        rest, _ = self._parser.trailing_data
        self._parser = h11.Connection(self._role, max_incomplete_event_size=1 << 20)
        if self._role is h11.CLIENT:
            self._parser.send(h11.Request(method=method, target="/", headers=[("host", "-")]))
        if rest:
            self._parser.receive_data(rest)
        interim = []
        while isinstance(event := self.event(), h11.InformationalResponse):
            interim.append(event.status_code)
        return None if isinstance(event, h11.ConnectionClosed) else Message(event, interim=interim)

    def finish(self, message):
        parts = [message.body]
        while isinstance(event := self.event(), h11.Data):
            parts.append(event.data)
        message.body, message.trailers = b"".join(parts), list(event.headers)
        return message

    def read(self, method="POST"):
        return self.finish(self.begin(method))

    def ask(self, data, method="POST"):
        self.send(data)
        return self.read(method)

    def closed(self):
        """Waits for the other end to close, and says whether it sent nothing more."""
        try:
            return not self._parser.trailing_data[0] and self.socket.recv(1) == b""
        except ConnectionError:
            return True

    def close(self):
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def reset(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()


def connect(address):
    return Peer(socket.create_connection(address), h11.CLIENT)


def post(unit="u", body=b"{}", path="/predict", extra=""):
    named = "" if unit is None else f"x-user-id: {unit}\r\n"
    head = f"POST {path} HTTP/1.1\r\nHost: router\r\n{named}{extra}Content-Length: {len(body)}"
    return head.encode() + b"\r\n\r\n" + body


def response(body=b"{}", status=200, extra="", kind="application/json"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"HTTP/1.1 {status} X\r\nContent-Type: {kind}\r\n{extra}Content-Length: {len(body)}"
    return head.encode() + b"\r\n\r\n" + body


STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class Server:
    """`respond(peer, request)` returns bytes to send, or does its own sending. While `streams` is
    set it is called as soon as the head has come."""

    def __init__(self, respond=None, tls=None, address=("127.0.0.1", 0)):
        self.respond = respond or (lambda peer, request: response())
        self.streams = False
        self.requests, self.peers, self.malformed = [], [], []
        self._tls = tls
        self._listener = socket.create_server(address, backlog=2048)
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def always(self, data):
        self.respond = lambda peer, request: data

    def hang(self):
        """Answer nothing. Returns a list that grows as the callers hang up."""
        gone = []
        self.respond = lambda peer, request: gone.append(peer.closed())
        return gone

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(sock,), daemon=True).start()

    def _serve(self, sock):
        with contextlib.suppress(OSError), sock:
            secured = self._tls.wrap_socket(sock, server_side=True) if self._tls else sock
            self.peers.append(peer := Peer(secured, h11.SERVER))
            try:
                while request := peer.begin():
                    self.requests.append(request if self.streams else peer.finish(request))
                    if data := self.respond(peer, request):
                        peer.send(data)
            except h11.RemoteProtocolError as error:
                self.malformed.append(str(error))

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for peer in self.peers:
            peer.close()
