"""A loopback HTTP proxy before the tests' own S3 server, which records requests and can spoil replies."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def proxy(endpoint, fault=lambda number, method, path: None):
    """Yields its endpoint and its log. `fault` may answer "503" or "cut" for a request."""
    log = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            log.append((self.command, self.path, self.headers.get("Range")))
            spoil = fault(len(log), self.command, self.path)
            status, headers, content = 503, [("Content-Length", "0")], b""
            if spoil != "503":
                with contextlib.closing(http.client.HTTPConnection(endpoint.removeprefix("http://"))) as server:
                    server.request(
                        self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
                    )
                    reply = server.getresponse()
                    status, headers, content = reply.status, reply.getheaders(), reply.read()
            self.send_response_only(status)
            for key, value in headers:
                chunked = key.lower() == "transfer-encoding"
                self.send_header(*(("Content-Length", str(len(content))) if chunked else (key, value)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if spoil == "cut" else content)
            self.close_connection = self.close_connection or (spoil == "cut" and bool(content))

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", log
        finally:
            server.shutdown()
