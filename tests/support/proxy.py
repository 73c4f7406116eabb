"""A loopback proxy that loses a connection at a chosen moment."""

import select
import socket
import threading
from contextlib import suppress

from tests.support.servers import LOOPBACK


class Proxy:
    """Use it in a `with` block. It passes everything on until `cut_at` says otherwise."""

    def __init__(self, server_port):
        self._server_port = server_port
        self._listener = socket.create_server((LOOPBACK, 0))
        self._orders = []
        self.port = self._listener.getsockname()[1]
        self.cuts = 0

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut_at(self, marker, *, delivered):
        """Cut the next request that holds `marker`: before the server sees it, or its answer."""
        self._orders.append((marker, delivered))

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        address = LOOPBACK, self._server_port
        with suppress(OSError), client, socket.create_connection(address) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 20)):
                    return
                if source is client and self._orders and self._orders[0][0] in data:
                    _, delivered = self._orders.pop(0)
                    if delivered:
                        server.sendall(data)
                        server.recv(1 << 20)
                    self.cuts += 1
                    return
                (server if source is client else client).sendall(data)
