"""A loopback TCP relay that holds each request back, as distance would. It costs almost no CPU."""

import contextlib
import os
import socket
import socketserver
import threading
import time
from collections.abc import Iterator

_AT_ONCE = 1 << 20


def _relay(source: socket.socket, target: socket.socket, answered: threading.Event, delay: float | None) -> None:
    """The client's bytes wait `delay` whenever the server was the last to speak."""
    outlet, inlet = os.pipe()
    with contextlib.suppress(OSError):
        while size := os.splice(source.fileno(), inlet, _AT_ONCE):
            if delay is None:
                answered.set()
            elif answered.is_set():
                answered.clear()
                time.sleep(delay)
            while size:
                size -= os.splice(outlet, target.fileno(), size)
        target.shutdown(socket.SHUT_WR)
    os.close(outlet)
    os.close(inlet)


@contextlib.contextmanager
def delayed(endpoint: str, delay: float) -> Iterator[str]:
    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            answered = threading.Event()
            answered.set()
            with socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2]))) as server:
                for connection in (server, self.request):
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                replies = threading.Thread(target=_relay, args=(server, self.request, answered, None), daemon=True)
                replies.start()
                _relay(self.request, server, answered, delay)
                replies.join()

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 256

    with Server(("127.0.0.1", 0), Handler) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_address[1]}"
        finally:
            relay.shutdown()
