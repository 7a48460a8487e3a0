import json
from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness.core.data_table import parse_list_literal
from harness.core.errors import InputError
from harness.core.files import MAX_FILE_BYTES
from harness.data.readers import open_table
from harness.rendering.writers import TABLE_WRITERS, write_table
from tests.data.helpers import LABEL_COUNTS, LABELLED_ROWS, count_labels
from tests.helpers import read_csv, write_csv, write_jsonl

COLUMNS = {"id": ["007", "8", "9"], "text": ["NA", 'ሰላም, "you"\nall', "null"], "label": ["None", "0", "true"]}
CLEAN_CSV = 'id,text,label\n007,NA,None\n8,"ሰላም, ""you""\nall",0\n9,null,true\n'


def read_columns(name, content=None):
    """Return the `COLUMNS` of the file `name`, after writing `content` to it if that is given."""
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_table(Path(name), ["text", "label"]).read_columns(COLUMNS)


@pytest.mark.parametrize("suffix", TABLE_WRITERS)
def test_cells_are_read_as_text_in_every_format(suffix):
    write_table(Path(f"a{suffix}"), list(COLUMNS), zip(*COLUMNS.values(), strict=True))
    assert read_columns(f"a{suffix}") == COLUMNS


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN_CSV,
        CLEAN_CSV.replace(",", ";").replace("ሰላም;", "ሰላም,"),
        CLEAN_CSV.replace(",", "\t").replace("ሰላም\t", "ሰላም,"),
        CLEAN_CSV.replace(",", ", ").replace("ሰላም,  ", "ሰላም, "),
        "\n\n" + CLEAN_CSV.replace("None\n", "None\n\n,,\n") + "\n",
        'Comments, "May" export\nText\n\n' + CLEAN_CSV,
        "sep=,\n" + CLEAN_CSV,
        CLEAN_CSV.replace("id,text,label", " ID ,Text,LABEL"),
        CLEAN_CSV.replace("None\n", "None\rid,text,label\r\n"),
        CLEAN_CSV.replace("None\n", "None,,\n"),
    ],
)
def test_csv_variant_reads_like_the_clean_file(content):
    assert read_columns("a.csv", content) == COLUMNS


def test_workbook_title_rows_and_other_sheets_are_skipped():
    with pandas.ExcelWriter("a.xlsx", engine="xlsxwriter") as workbook:
        pandas.DataFrame({"notes": ["none"]}).to_excel(workbook, sheet_name="About")
        pandas.DataFrame(COLUMNS | {"id": ["007", 8, 9.0]}).to_excel(
            workbook, sheet_name="Data", startrow=3, startcol=1, index=False
        )
        workbook.sheets["Data"].write(0, 0, "My comments")
    assert read_columns("a.xlsx") == COLUMNS


def test_unquoted_tab_separated_text_keeps_its_quotes():
    assert read_columns("a.tsv", 'id\ttext\tlabel\n1\t"Oh\ta\n2\tno"\tb\n')["text"] == ['"Oh', 'no"']


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.csv", CLEAN_CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", CLEAN_CSV.encode("utf-16-le"), "not UTF-8"),
        ("a.csv", "id,text,label\n1,não,a\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "id,text,label\n1,oh, no,a\n", "row 2: found 4 cells"),
        ("a.csv", 'id,text,label\n1,"oh,a\n2,no,b\n', "Close every quote"),
        ("a.csv", "id,text,text,label\n1,a,b,c\n", "2 columns named 'text'"),
        ("a.csv", "id,comment,label\n1,a,b\n", "no column 'text'; it has 'id', 'comment', 'label'"),
        ("a.csv", "", "is empty"),
        pytest.param(
            "a.csv", f"id,text,label\n1,{'x' * 1_000_001},a\n", "1,000,000 characters", id="long cell"
        ),
        pytest.param(
            "a.json",
            json.dumps([{"id": 1, "label": 1, "text": "x" * 1_000_001}]),
            "1,000,000",
            id="long value",
        ),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("a.jsonl", '{"id": 1}\n{"id": ', "line 2"),
        ("a.json", "[1, 2]", "one object per row"),
        ("a.xlsx", "text,label", "not a readable workbook"),
        ("a.parquet", "text,label", "not a readable Parquet"),
        ("a.docx", "", "Cannot tell the format"),
    ],
)
def test_read_error_names_the_file_and_the_cause(name, content, expected_message):
    with pytest.raises(InputError, match=expected_message) as caught:
        read_columns(name, content)
    assert name in str(caught.value)


def test_file_over_the_size_limit_is_rejected():
    with Path("a.csv").open("wb") as sparse_file:
        sparse_file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="larger than 2 GB"):
        read_columns("a.csv")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text(st.sampled_from('a ,;|\t"\n\rሰ')), min_size=1, max_size=5))
def test_any_text_round_trips_through_csv(texts):
    write_csv("a.csv", [{"id": index, "text": text, "label": "x"} for index, text in enumerate(texts)])
    assert read_columns("a.csv")["text"] == texts


@given(
    st.lists(st.text("ab \rሰ", min_size=1).map("x{}x".format), min_size=1, max_size=4),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([",", "\t"]),
    st.booleans(),
)
def test_bare_carriage_return_in_a_cell_is_data(texts, line_ending, delimiter, is_text_first):
    rows = [["text", "label"], *([text, "a"] for text in texts)]
    lines = [delimiter.join(row if is_text_first else reversed(row)) + line_ending for row in rows]
    Path("t.csv").write_bytes("".join(lines).encode())
    assert open_table(Path("t.csv"), ["text"]).read_columns(["text"])["text"] == texts


@pytest.mark.parametrize("line_ending", ["\r", "\r\r\n"])
def test_lines_may_end_in_carriage_returns(line_ending):
    Path("t.csv").write_bytes(line_ending.join(["text,label", '"a\nb",x', "c,y"]).encode())
    assert list(open_table(Path("t.csv"), ["text"]).read_rows()) == [["a\nb", "x"], ["c", "y"]]


@pytest.mark.parametrize(("write_rows", "filename"), [(write_csv, "mine.csv"), (write_jsonl, "mine.jsonl")])
def test_invalid_utf8_error_names_the_line(cli, write_rows, filename):
    path = write_rows(filename, LABELLED_ROWS * 20)
    lines = path.read_bytes().splitlines(keepends=True)
    lines[899] = lines[899].replace(b" ", b"\xe9", 1)
    path.write_bytes(b"".join(lines))
    assert "line 900." in cli.error("data --data", path)


@pytest.fixture(params=[("a.txt", "\t"), ("a.tsv", "\t"), ("a.csv", ";")], ids=["txt", "tsv", "csv"])
def headerless_file(request):
    filename, delimiter = request.param
    lines = [delimiter.join([f'so, it"s {row["text"]}', row["label"], "other"]) for row in LABELLED_ROWS]
    Path(filename).write_text("\n".join(lines), encoding="utf-8")
    return filename


def test_missing_header_error_suggests_the_header_flag(cli, headerless_file):
    assert "--header" in cli.error("data --data", headerless_file)


def test_header_flag_names_the_columns(cli, headerless_file):
    assert count_labels(cli, f"--data {headerless_file} --header text,label,") == LABEL_COUNTS


def test_header_flag_with_the_wrong_column_count_is_rejected(cli, headerless_file):
    assert "7 columns" in cli.error(f"data --data {headerless_file} --header text,label,,,,,")


def test_init_stores_the_header_flag(cli, headerless_file):
    cli(f"init {headerless_file} --header text,label,other")
    assert count_labels(cli, "--benchmark a.toml") == LABEL_COUNTS


def test_header_flag_names_the_columns_of_a_workbook(cli):
    first_row, *other_rows = (list(row.values()) for row in LABELLED_ROWS)
    write_table(Path("a.xlsx"), first_row, other_rows)
    assert count_labels(cli, "--data a.xlsx --header text,label") == LABEL_COUNTS


def test_single_column_text_file_has_one_cell_per_line(cli):
    [record] = cli.json("train --model majority --data", write_csv("mine.csv", LABELLED_ROWS))
    lines = ['"Well, no', "a\tb; c", "third"]
    Path("new.txt").write_text("\n".join(lines))
    cli("predict --data new.txt --header text --model", record["path"])
    assert [row["text"] for row in read_csv("new-labelled.csv")] == lines


@pytest.mark.filterwarnings("error")
@given(st.lists(st.text("ab ,'\\ሰ", min_size=1).map("x{}x".format), max_size=30))
def test_list_cell_is_parsed_in_python_json_and_numpy_notation(items):
    for cell in (str(items), json.dumps(items), str(np.array(items, dtype=object))):
        assert parse_list_literal(cell) == items


@pytest.fixture
def binary_parquet_file():
    pandas.DataFrame(LABELLED_ROWS).map(str.encode).to_parquet("mine.parquet")
    return Path("mine.parquet")


def test_parquet_binary_columns_are_decoded(cli, binary_parquet_file):
    assert count_labels(cli, f"--data {binary_parquet_file}") == LABEL_COUNTS
    texts = open_table(binary_parquet_file, []).read_columns(["text"])["text"]
    assert texts == [row["text"] for row in LABELLED_ROWS]


def test_corrupt_parquet_data_is_reported(cli, binary_parquet_file):
    content = binary_parquet_file.read_bytes()
    binary_parquet_file.write_bytes(content[:10] + b"\xff" * 390 + content[400:])
    assert "not a readable Parquet file" in cli.error("data --data", binary_parquet_file)
