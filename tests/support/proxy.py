"""A loopback proxy that counts round trips, and holds or loses connections at chosen moments."""

import re
import select
import socket
import threading
from contextlib import suppress

from tests.support.servers import LOOPBACK


class Hold:
    """A `with` block on it begins once the connection is held, and lets that go on at its end."""

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()

    def __enter__(self):
        assert self.reached.wait(30), "the request never came"

    def __exit__(self, *exception):
        self.released.set()


class Proxy:
    """Use it in a `with` block. It passes everything on until `cut_at` says otherwise."""

    def __init__(self, server_port):
        self._server_port = server_port
        self._listener = socket.create_server((LOOPBACK, 0))
        self._orders = []
        self.port = self._listener.getsockname()[1]
        self.cuts = 0
        self.latency = 0.0
        """Answers are held until the client has been quiet for this long."""
        self.round_trips = 0
        self.rewrites = {}
        """Bytes to look for in either direction, and what to put in their place, once."""
        self._era = 0

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut_at(self, marker, *, delivered, answer_ends=b""):
        """Cut the next request that holds `marker`: before the server sees it, or its answer."""
        self._orders.append((marker, delivered, answer_ends, None))

    def hold_at(self, marker, *, delivered):
        """Hold a request, or its answer, where `cut_at` would cut it."""
        self._orders.append((marker, delivered, b"", hold := Hold()))
        return hold

    def go_silent(self):
        """Pass nothing more on the connections that are open, and tell neither end."""
        self._era += 1

    def in_front_of(self, url):
        """The same database or broker, reached through this proxy."""
        return re.sub(f":{self._server_port}(?=[/;])", f":{self.port}", url)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        address, era = (LOOPBACK, self._server_port), self._era
        with suppress(OSError), client, socket.create_connection(address) as server:
            asked = False
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, server], [], [])[0][0]
                if source is server and select.select([client], [], [], self.latency)[0]:
                    source = client
                data, asked = source.recv(1 << 20), asked or source is client
                if era != self._era:
                    while client.recv(1 << 20):
                        pass
                    return
                if not data:
                    return
                if source is server:
                    self.round_trips += asked
                    asked = False
                for old in [old for old in self.rewrites if old in data]:
                    data = data.replace(old, self.rewrites.pop(old))
                if source is client and self._orders and self._orders[0][0] in data:
                    _, delivered, answer_ends, hold = self._orders.pop(0)
                    if delivered:
                        server.sendall(data)
                        source, data = server, server.recv(1 << 20)
                        while data and not data.endswith(answer_ends):
                            data = server.recv(1 << 20)
                    if not hold:
                        self.cuts += 1
                        return
                    hold.reached.set()
                    hold.released.wait()
                (server if source is client else client).sendall(data)
