"""Memory of a reshape and an export from s3:// to s3:// on MinIO, called directly and as a Prefect flow."""

import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import fsspec
import s3fs

from benchmarks.measure import SHARDFLOW, arguments, large_checkpoint, measure
from tests.support import servers
from tests.support.environment import isolate

JOBS = {"reshape to DP 3": ("reshape", "--dp", "3"), "export": ("export",)}


def digests(filesystem: Any, folder: str) -> dict[str, str]:
    found = {}
    for path in filesystem.find(folder):
        if not path.endswith("shardflow-manifest.json"):
            with filesystem.open(path) as file:
                digest = hashlib.sha256()
                while block := file.read(2**24):
                    digest.update(block)
            found[path.removeprefix(folder)] = digest.hexdigest()
    return found


def main() -> None:
    options = arguments(__doc__).parse_args()
    if not servers.find_minio():
        sys.exit("This benchmark needs MinIO.")
    root = large_checkpoint(options.folder)
    with tempfile.TemporaryDirectory(dir=options.folder.resolve()) as name:
        scratch = Path(name)
        isolate(scratch)
        with servers.s3_server(scratch) as endpoint, servers.prefect_server(scratch) as api:
            os.environ |= {"AWS_ENDPOINT_URL": endpoint, "PREFECT_API_URL": api}
            bucket = s3fs.S3FileSystem(use_listings_cache=False)
            bucket.mkdir("bench")
            for path in (path for path in root.rglob("*") if path.is_file()):
                bucket.put_file(str(path), f"bench/source/{path.relative_to(root)}")
            for job, (verb, *flags) in JOBS.items():
                local = scratch / "local"
                print(f"{job:16} {'disk to disk':25}{measure([*SHARDFLOW, verb, root, local, *flags, '--no-prefect'])}")
                wanted = digests(fsspec.filesystem("file"), str(local))
                shutil.rmtree(local)
                for way, flag in (("bucket to bucket", "--no-prefect"), ("bucket to bucket, a flow", "--prefect")):
                    command = [*SHARDFLOW, verb, "s3://bench/source", "s3://bench/out", *flags, flag]
                    print(f"{job:16} {way:25}{measure(command, may_write_files=False)}", flush=True)
                    if digests(bucket, "bench/out") != wanted:
                        sys.exit("The bucket's result differs from the disk's.")
                    bucket.rm("bench/out", recursive=True)
    print("Each bucket run was forbidden to write to any local file, and gave the same bytes as the run on disk.")


if __name__ == "__main__":
    main()
