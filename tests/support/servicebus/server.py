"""The stand-in's process. It prints its port, then answers commands until its input ends.

A connection string has one endpoint, so one port serves both HTTPS and AMQP.
"""

import gc
import json
import socket
import socketserver
import ssl
import sys
import threading
from contextlib import suppress

from proton.reactor import Container

from tests.support.servers import LOOPBACK, free_port
from tests.support.servicebus.administration import Administration
from tests.support.servicebus.namespace import Namespace
from tests.support.servicebus.peer import Peer

TLS_HANDSHAKE = b"\x16"


class Endpoint(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, namespace, tls, peer_port):
        super().__init__((LOOPBACK, 0), None)
        self._namespace, self._tls, self._peer_port = namespace, tls, peer_port
        self._relayed = set()

    def finish_request(self, client, address):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        with suppress(OSError):
            if client.recv(1, socket.MSG_PEEK) == TLS_HANDSHAKE:
                with self._tls.wrap_socket(client, server_side=True) as secured:
                    Administration(secured, address, self._namespace)
            else:
                self._relay_to_peer(client)

    def drop_connections(self):
        for client in self._relayed.copy():
            hang_up(client)

    def _relay_to_peer(self, client):
        self._relayed.add(client)
        with socket.create_connection((LOOPBACK, self._peer_port)) as peer:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            replies = in_background(relay, peer, client)
            relay(client, peer)
            replies.join()
        self._relayed.discard(client)


def relay(source, destination):
    with suppress(OSError):
        while data := source.recv(65536):
            destination.sendall(data)
    hang_up(destination)


def hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def main(certificate, key):
    gc.disable()  # Proton is not thread-safe, and any thread might collect its objects.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    namespace, peer_port, listening = Namespace(), free_port(), threading.Event()
    in_background(Container(Peer(namespace, peer_port, listening)).run)
    if not listening.wait(10):
        sys.exit("the AMQP peer did not start")
    endpoint = Endpoint(namespace, tls, peer_port)
    in_background(endpoint.serve_forever)
    print(endpoint.server_address[1], flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        target = endpoint if name == "drop_connections" else namespace
        with namespace.mutex:
            print(json.dumps(getattr(target, name)(*arguments)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
