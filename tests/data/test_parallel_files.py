from pathlib import Path

import pytest

from tests.data.helpers import load_split

TEXTS = ['"Well, no', "a\tb; c\u2028d\re", "", "last"]


def write_parallel_files(split_name, texts, labels, line_ending="\n"):
    Path("data").mkdir(exist_ok=True)
    for name, lines in {"text": texts, "labels": labels}.items():
        content = "".join(line + line_ending for line in lines)
        Path(f"data/{split_name}_{name}.txt").write_text(content, encoding="utf-8-sig", newline="")


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_lines_are_paired_in_order(line_ending):
    write_parallel_files("test", TEXTS, ["0", "1", "1", "0", ""], line_ending)
    split = load_split("test", data="data")
    assert (split.texts, split.gold["label"].to_stored()) == (TEXTS, [0, 1, 1, 0])


def test_blank_label_does_not_shift_later_rows():
    write_parallel_files("test", "abc", ["0", "", "1"])
    assert load_split("test", data="data").texts == ["a", "c"]


def test_header_lines_are_skipped():
    write_parallel_files("test", ["text", "a", "b"], ["label", "0", "1"])
    assert load_split("all", data="data/test_text.txt").texts == ["a", "b"]


def test_different_line_counts_are_rejected(cli):
    write_parallel_files("test", "abc", "01")
    assert "has 3 texts, but data/test_labels.txt has 2 labels" in cli.error("data --data data")


def test_init_declares_parallel_files(cli):
    write_parallel_files("train", "abcd", "0101")
    write_parallel_files("test", "ef", "10")
    cli("init data")
    assert load_split("test", benchmark="data/benchmark.toml").gold["label"].to_stored() == [1, 0]
