"""MinIO servers for the benchmarks, rclone, and the servers' own counts of requests and bytes."""

import contextlib
import os
import re
import shutil
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import s3fs

from benchmarks.measure import Command, measure
from tests.support import servers

_RCLONE = shutil.which(
    "rclone", path=f"{Path(__file__).parents[1] / '.tools/rclone/bin'}{os.pathsep}{os.environ['PATH']}"
)


class Traffic(NamedTuple):
    requests: float
    sent_bytes: float


class Service:
    """One server, with the bucket `bench`. rclone knows it as `name`."""

    def __init__(self, name: str, endpoint: str) -> None:
        self.name, self.endpoint = name, endpoint
        self.files = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False, skip_instance_cache=True)
        self.files.mkdir("bench")
        settings = {"TYPE": "s3", "PROVIDER": "Minio", "ENV_AUTH": "true", "ENDPOINT": endpoint}
        os.environ |= {f"RCLONE_CONFIG_{name.upper()}_{key}": value for key, value in settings.items()}

    def remote(self, path: str) -> str:
        return f"{self.name}:bench/{path}"

    def upload(self, folder: Path, path: str) -> str:
        measure(rclone("copy", folder, self.remote(path)))
        return f"s3://bench/{path}"

    def remove(self, *paths: str) -> None:
        for path in paths:
            self.files.rm(f"bench/{path}", recursive=True)

    def options(self, *sides: str, endpoint: str | None = None) -> list[str]:
        return [word for side in sides for word in (f"--{side}-option", f"endpoint_url={endpoint or self.endpoint}")]

    def traffic(self) -> Traffic:
        """Since the server started."""
        time.sleep(0.2)
        with urllib.request.urlopen(f"{self.endpoint}/minio/metrics/v3/api/requests") as reply:
            metrics = reply.read().decode()
        names = ("minio_api_requests_total", "minio_api_requests_traffic_sent_bytes")
        return Traffic(*(sum(map(float, re.findall(rf"(?m)^{name}\{{.*\}} (\S+)$", metrics))) for name in names))


@contextlib.contextmanager
def service(scratch: Path, name: str, tls: bool = False) -> Iterator[Service]:
    if not servers.find_minio() or not _RCLONE:
        sys.exit("This benchmark needs MinIO and rclone.")
    (scratch / name).mkdir()
    os.environ["MINIO_PROMETHEUS_AUTH_TYPE"] = "public"
    with servers.s3_server(scratch / name, tls=tls) as endpoint:
        if tls:
            os.environ["AWS_CA_BUNDLE"] = str(scratch / name / "certs" / "public.crt")
        yield Service(name, endpoint)


def rclone(*arguments: str | Path) -> Command:
    return [str(_RCLONE), "--config", "", *arguments]
