"""The zip directory, compared with what `zipfile` reads."""

import io
import zipfile

import pytest

from shardflow.containers.torch_zip.central_directory import parse_directory


@pytest.mark.parametrize("zip64", [False, True])
@pytest.mark.parametrize(("before", "comment"), [(b"", b""), (b"#!stub\n", b"a comment")])
def test_records_are_where_zipfile_finds_them(monkeypatch, zip64, before, comment):
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.comment = comment
        for index, size in enumerate((300, 0, 5, 0, 70)):
            archive.writestr(f"modèle/data/{index}", bytes([index]) * size)
    data = before + stream.getvalue()
    found = parse_directory(lambda offset, size: data[offset : offset + size], len(data))
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        infos = archive.infolist()
        assert found.start == archive.start_dir
    assert found.offsets == [info.header_offset for info in infos]
    assert [name.encode("latin-1").decode() for name in found.names] == [info.filename for info in infos]
    assert [(one.header_offset, one.size, one.crc) for one in found.filled] == [
        (info.header_offset, info.file_size, info.CRC) for info in infos if info.file_size
    ]
