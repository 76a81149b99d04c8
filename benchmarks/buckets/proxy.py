"""Stands between a client and a store on localhost. It counts, delays and drops."""

import contextlib
import re
import socket
import socketserver
import threading
import time
import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass

# The store gets the request, and the client a closed connection.
LOSE_REPLY = "lose the reply"
# The reply breaks off after its first bytes.
CUT_REPLY = "cut the reply"

_BLOCK = 1024 * 1024


@dataclass
class Request:
    method: str
    # With the query.
    path: str
    head: bytes
    # The bytes of its body, and of the whole reply.
    sent: int
    received: int = 0
    fate: str | bytes | None = None


class Proxy(socketserver.ThreadingTCPServer):
    """`decide` may wait. It returns None, a fate from above, or bytes to answer with."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.store_port = port
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.requests: list[Request] = []
        self.latency = 0.0
        self.decide: Callable[[Request], str | bytes | None] = lambda request: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


def answer(status: str, body: str = "") -> bytes:
    head = f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    return (head + body).encode()


class _Connection(socketserver.StreamRequestHandler):
    server: Proxy
    disable_nagle_algorithm = True

    def handle(self) -> None:
        address = "127.0.0.1", self.server.store_port
        with contextlib.suppress(OSError), socket.create_connection(address) as store:
            store.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            replies = threading.Thread(target=self._pass_replies, args=(store,), daemon=True)
            self._current: Request | None = None
            replies.start()
            try:
                while self._pass_request(store):
                    pass
            finally:
                store.shutdown(socket.SHUT_RDWR)
                replies.join()

    def _pass_request(self, store: socket.socket) -> bool:
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (line := self.rfile.readline()):
                return False
            head += line
        method, path, _ = head.decode().split(" ", 2)
        length = re.search(rb"\ncontent-length: *(\d+)", head, re.IGNORECASE)
        left = int(length[1]) if length else 0
        request = Request(method, urllib.parse.unquote(path), head, left)
        self.server.requests.append(request)
        request.fate = self.server.decide(request)
        time.sleep(self.server.latency)
        if isinstance(request.fate, bytes):
            self.rfile.read(left)
            self.wfile.write(request.fate)
            return False
        self._current = request
        # A small one is passed on whole or not at all, as a real store would take it.
        if b"100-continue" not in head and left <= _BLOCK:
            body = self.rfile.read(left)
            store.sendall(head + body if len(body) == left else b"")
            return len(body) == left
        store.sendall(head)
        block = memoryview(bytearray(_BLOCK))
        while left and (count := self.rfile.readinto1(block[:left])):  # type: ignore[attr-defined]
            store.sendall(block[:count])
            left -= count
        return not left

    def _pass_replies(self, store: socket.socket) -> None:
        block = memoryview(bytearray(_BLOCK))
        with contextlib.suppress(OSError):
            while (count := store.recv_into(block)) and (request := self._current):
                if request.fate == LOSE_REPLY:
                    break
                request.received += count
                self.connection.sendall(block[:count])
                if request.fate == CUT_REPLY and request.received > _BLOCK:
                    break
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
