"""Real servers on loopback, each stopped by the code that started it."""

import contextlib
import os
import shutil
import socket
import ssl
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

TOOLS = Path(__file__).parents[2] / ".tools" / "minio" / "bin"
AZURITE = TOOLS.parents[1] / "azurite" / "node_modules" / ".bin" / "azurite-blob"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find_minio():
    return shutil.which("minio", path=f"{TOOLS}{os.pathsep}{os.environ['PATH']}")


def _answers(url):
    try:
        with urllib.request.urlopen(url, timeout=5, context=ssl._create_unverified_context()):
            return True
    except urllib.error.HTTPError as refusal:  # Azurite has no page that needs no signature.
        return refusal.code == 400
    except OSError:
        return False


@contextlib.contextmanager
def _serving(command, health_url, log, env):
    with open(log, "wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | env)
    try:
        deadline = time.monotonic() + 180
        while True:
            if _answers(health_url):
                break
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{Path(log).read_text()}")
            time.sleep(0.1)
        yield
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextlib.contextmanager
def s3_server(folder, key=None, secret=None, tls=False):
    """Yields the endpoint of MinIO, or of moto where MinIO is not installed. `tls` writes certs/public.crt."""
    port = free_port()
    endpoint = f"http{'s' * tls}://127.0.0.1:{port}"
    if tls:
        (folder / "certs").mkdir()
        subject = ["-subj", "/CN=tests", "-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-keyout", folder / "certs/private.key", "-out", folder / "certs/public.crt"]
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files]
        subprocess.run(command, check=True, capture_output=True)
    if minio := find_minio():
        command = [minio, "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder / "data")]
        command += ["--console-address", f"127.0.0.1:{free_port()}", "--certs-dir", str(folder / "certs")]
        health = "/minio/health/cluster"
    else:
        command, health = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], "/"
    keys = {
        "MINIO_ROOT_USER": key or os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": secret or os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    with _serving(command, endpoint + health, folder / "s3.log", keys | {"MINIO_BROWSER": "off"}):
        yield endpoint


@contextlib.contextmanager
def azurite(folder):
    """Yields a connection string, with an account and a key that exist only here."""
    port, key = free_port(), "c2hhcmRmbG93LXRlc3Qta2V5"
    command = [str(AZURITE), "--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence", "--silent"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    endpoint = f"http://127.0.0.1:{port}"
    with _serving(command, endpoint, folder / "azurite.log", {"AZURITE_ACCOUNTS": f"tests:{key}"}):
        yield f"DefaultEndpointsProtocol=http;AccountName=tests;AccountKey={key};BlobEndpoint={endpoint}/tests;"


@contextlib.contextmanager
def gcs_emulator(folder):
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "gcp_storage_emulator",
        "start",
        "-H",
        "127.0.0.1",
        "--port",
        str(port),
        "-M",
        "-q",
    ]
    with _serving(command, f"http://127.0.0.1:{port}/", folder / "gcs.log", {}):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def prefect_server(folder, database=None):
    """`database` is a connection URL. The default is SQLite in `folder`."""
    port = free_port()
    api = f"http://127.0.0.1:{port}/api"
    command = [
        sys.executable,
        "-m",
        "prefect",
        "server",
        "start",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--no-ui",
    ]
    env = {"PREFECT_HOME": str(folder), "PREFECT_API_URL": api}
    env |= {"PREFECT_API_DATABASE_CONNECTION_URL": database} if database else {}
    with _serving(command, f"{api}/health", folder / "prefect.log", env):
        yield api
