"""Folders into and out of the test bucket."""

from tests.support.cases import files_in


def upload(s3, folder, prefix):
    for path, data in files_in(folder).items():
        s3.pipe_file(f"{s3.bucket}/{prefix}/{path}", data)
    return f"s3://{s3.bucket}/{prefix}"


def download(s3, prefix):
    keys = [key for key in s3.find(f"{s3.bucket}/{prefix}") if not key.endswith("shardflow-manifest.json")]
    return {key.removeprefix(f"{s3.bucket}/{prefix}/"): s3.cat_file(key) for key in keys}
