"""A Prefect server with its UI on loopback, for `serve` when none is configured. It ends with its parent."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator

from prefect import settings

from shardflow.errors import ShardflowError

_HOST = "127.0.0.1"
_USUAL_PORT = 4200
_STARTUP_TIMEOUT_S = 180
_SHUTDOWN_TIMEOUT_S = 20


def _free_port(wanted: int | None) -> int:
    for port in (_USUAL_PORT, 0) if wanted is None else (wanted,):
        with contextlib.suppress(OSError, OverflowError), socket.create_server((_HOST, port)) as probe:
            return int(probe.getsockname()[1])
    raise ShardflowError(
        f"Cannot listen on port {wanted}. Choose another, or set PREFECT_API_URL if a Prefect server has it."
    )


@contextlib.contextmanager
def local_server(port: int | None, ephemeral: bool = False) -> Iterator[str]:
    """Yields the API's address. The database is the one in Prefect's settings: by default SQLite.

    An `ephemeral` server only records runs, as Prefect's embedded one does. It has no UI, and schedules nothing.
    """
    current, port = settings.get_current_settings(), _free_port(port)
    address = f"http://{_HOST}:{port}"
    environment = {
        # Prefect's default lets any page in the user's browser call the API.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"{address},http://localhost:{port}",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(current.home / "ui"),
        **current.to_environment_variables(exclude_unset=True),
        **os.environ,
        "PREFECT_API_URL": f"{address}/api",
        "PREFECT_SERVER_UI_API_URL": f"{address}/api",
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "0",
        "PREFECT__SERVER_FINAL": "1",
        "PREFECT__SERVER_EPHEMERAL": "1" * ephemeral,
    }
    current.home.mkdir(parents=True, exist_ok=True)
    log = current.home / ("shardflow-embedded-server.log" if ephemeral else "shardflow-server.log")
    with log.open("wb") as output:
        command = [sys.executable, "-m", __name__, str(port)]
        # In a session of its own it outlives Ctrl-C, until the runs have been stopped and the schedules paused.
        server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment, start_new_session=True
        )
    try:
        deadline = time.monotonic() + _STARTUP_TIMEOUT_S
        while not _answers(address):
            if server.poll() is not None or time.monotonic() > deadline:
                raise ShardflowError(f"The Prefect server did not start. Its log is {log}.")
            time.sleep(0.25)
        yield f"{address}/api"
    finally:
        server.terminate()
        try:
            server.communicate(timeout=_SHUTDOWN_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            server.kill()
            server.communicate()


def _answers(address: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError, http.client.HTTPException), direct.open(f"{address}/api/health", timeout=5):
        return True
    return False


def _main(port: int) -> None:
    import uvicorn

    def end_with_parent() -> None:
        while os.read(sys.stdin.fileno(), 1):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=end_with_parent, daemon=True).start()
    app = "prefect.server.api.server:create_app"
    uvicorn.run(app, factory=True, host=_HOST, port=port, log_level="warning", timeout_graceful_shutdown=5)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
