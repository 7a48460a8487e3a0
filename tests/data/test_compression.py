import gzip
import zipfile
from pathlib import Path

import pytest

from harness.core import compression
from harness.rendering.writers import TABLE_WRITERS, write_table
from tests.data.helpers import LABEL_COUNTS, LABELLED_ROWS, count_labels, load_split
from tests.helpers import create_toy_benchmark, make_toy_labels, read_csv, write_csv, write_prediction_file


def compress_file(path, suffix):
    """Replace `path` with a .gz file or a .zip archive, and return the new path."""
    compressed_path = Path(f"{path}{suffix}")
    if suffix == ".gz":
        compressed_path.write_bytes(gzip.compress(path.read_bytes()))
    else:
        write_archive(compressed_path, {path.name: path.read_bytes()})
    path.unlink()
    return compressed_path


def write_archive(path, content_by_name):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in content_by_name.items():
            archive.writestr(name, content)


@pytest.fixture(params=[".gz", ".zip"])
def suffix(request):
    return request.param


@pytest.mark.parametrize("table_suffix", TABLE_WRITERS)
def test_compressed_file_equals_the_plain_file(table_suffix, suffix):
    path = Path(f"mine{table_suffix}")
    write_table(path, ["text", "label"], [list(row.values()) for row in LABELLED_ROWS])
    expected = load_split("test", data=path)
    split = load_split("test", data=compress_file(path, suffix))
    assert (split.benchmark.name, split.content_hash) == ("mine", expected.content_hash)


def test_archive_ignores_notes_and_macos_metadata(cli):
    content = write_csv("mine.csv", LABELLED_ROWS).read_bytes()
    write_archive("a.zip", {"a/mine.csv": content, "a/README.txt": "Hi", "__MACOSX/a/._mine.csv": "\0"})
    assert count_labels(cli, "--data a.zip") == LABEL_COUNTS


def test_archive_of_split_files_is_read_like_a_directory(cli):
    directory = create_toy_benchmark()
    write_archive("a.zip", {f"toy/{path.name}": path.read_bytes() for path in directory.glob("*.csv")})
    cli("init a.zip")
    for source in ({"data": "a.zip"}, {"benchmark": "a.toml"}):
        assert [len(load_split(name, **source)) for name in ("train", "validation", "test")] == [40, 20, 30]


def test_archive_with_several_tables_needs_a_member_path(cli):
    write_archive("a.zip", {"one.csv": write_csv("mine.csv", LABELLED_ROWS).read_bytes(), "two.csv": "x"})
    assert "such as a.zip/one.csv" in cli.error("data --data a.zip")
    assert "the archive has 'one.csv', 'two.csv'" in cli.error("data --data a.zip/three.csv")
    assert count_labels(cli, "--data a.zip/one.csv") == LABEL_COUNTS


def test_decompressed_size_is_limited(cli, monkeypatch, suffix):
    path = write_csv("mine.csv", LABELLED_ROWS)
    byte_count = path.stat().st_size
    path = compress_file(path, suffix)
    monkeypatch.setattr(compression, "MAX_DECOMPRESSED_BYTES", byte_count - 1)
    assert "decompresses to over" in cli.error("data --data", path)
    monkeypatch.setattr(compression, "MAX_DECOMPRESSED_BYTES", byte_count)
    assert count_labels(cli, f"--data {path}") == LABEL_COUNTS


def test_size_limit_counts_every_gzip_member(cli, monkeypatch):
    Path("mine.csv.gz").write_bytes(gzip.compress(b"a" * 600) * 2)
    monkeypatch.setattr(compression, "MAX_DECOMPRESSED_BYTES", 1000)
    assert "mine.csv.gz decompresses to over" in cli.error("data --data mine.csv.gz")


def test_missing_compressed_file_is_reported(cli, suffix):
    assert "Check the path" in cli.error(f"data --data mine.csv{suffix}")


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[:-30], lambda data: data[:80] + bytes(20) + data[100:], lambda data: b"text,label"],
    ids=["truncated", "overwritten", "uncompressed"],
)
def test_corrupt_compressed_file_is_rejected(cli, suffix, corrupt):
    path = compress_file(write_csv("mine.csv", LABELLED_ROWS), suffix)
    path.write_bytes(corrupt(path.read_bytes()))
    assert f"Cannot decompress {path}" in cli.error("data --data", path)


def test_encoding_error_names_the_decompressed_line(cli, suffix):
    Path("mine.csv").write_bytes("text,label\na,x\nnão,y\n".encode("cp1252"))
    assert "first on line 3." in cli.error("data --data", compress_file(Path("mine.csv"), suffix))


def test_compressed_prediction_files_are_scored(cli, suffix):
    labels = make_toy_labels(30, {0, 1, 2})
    paths = [write_csv("p.csv", [{"prediction": label} for label in labels])]
    paths.append(write_prediction_file("q.json", labels))
    rows = cli.json(
        f"score --data {create_toy_benchmark()}", *(compress_file(path, suffix) for path in paths)
    )
    assert {row["model"]: row["tasks"]["tone"]["accuracy"] for row in rows} == {"p": 0.9, "q": 0.9}


def test_predict_names_its_output_after_the_decompressed_file(cli, suffix):
    path = compress_file(write_csv("mine.csv", LABELLED_ROWS), suffix)
    [record] = cli.json("train --model majority --data", path)
    cli(f"predict --data {path} --model", record["path"])
    assert len(read_csv("mine-labelled.csv")) == 60
