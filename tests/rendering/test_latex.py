"""Tables as LaTeX, compiled with pdflatex where it is installed."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import harness
from harness.commands.registry import COMMANDS
from harness.rendering.latex import render_latex_tables
from harness.rendering.results import Results
from harness.rendering.table import Cell, Note, Table, build_count_cell, build_percent_cell
from tests.helpers import (
    SHARED_DATA_DIRECTORY,
    create_toy_benchmark,
    make_comment_rows,
    make_toy_labels,
    write_csv,
    write_prediction_file,
)
from tests.rendering.pdf_text import extract_pdf_text, requires_pdftotext

requires_pdflatex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")

UNSAFE_TEXT = "<b> [x] *y a|b _c_ 5% $x$ \\input{x} &amp; # ~^ --flag !` é ọ̀ ș ą « α κ ጸርፊ 侮辱 😡"
LONG_NAME = "meta-llama/Meta-Llama-3.1-405B-Instruct-Turbo-FP8-dynamic"
# These are the ACL template's widths, with the shorter page and the wider font of the `article` class.
PREAMBLE = r"""\documentclass[twocolumn]{article}\usepackage{booktabs}
\setlength{\textwidth}{455pt}\setlength{\columnsep}{17pt}"""
COMMAND_LINES = [
    "data --data toy",
    "run --model gpt-4o --data toy --dry-run",
    "run --model gpt-4o --data toy --prompt chat,brief --perturb",
    "train --model majority --data toy --seeds 2",
    "ablate --model gpt-4o --data toy",
    "leaderboard runs external --data toy --by script --cost --pool-prompts",
    "score runs/toy-majority* --by script",
    "ensemble runs/toy-majority-seed0* runs/toy-majority-seed1*",
    "runs",
    "agreement --benchmark voted.toml",
    "estimate --data checked.csv --prediction-column size --checked-column script --by label",
    "study paper.toml",
    "audit external --data toy",
    "compare external/a.json external/b.json --data toy --by script",
    "predict --model gpt-4o --labelled toy --text 'you fool n3'",
]
COMMANDS_WITHOUT_LATEX = {"caption", "init", "prompt", "report", "sample", "serve"}


def extract_captions(source):
    return re.findall(r"^\\caption\{(.*)\}$", source, re.MULTILINE)


def build_edge_case_tables():
    score = build_percent_cell(0.5, (0.25, 0.75))
    return [
        Table(
            UNSAFE_TEXT,
            [UNSAFE_TEXT, "n"],
            [[UNSAFE_TEXT, Cell("1", "5%", 1)], ["[a]", build_count_cell(2)]],
            [UNSAFE_TEXT],
            {1: UNSAFE_TEXT},
        ),
        Table(
            "Long", ["Row", "Score"], [[f"row{index}", score] for index in range(130)], [], {0: "a", 70: "b"}
        ),
        Table("Wide", ["Model", *(f"task{index}" for index in range(25))], [[LONG_NAME * 2, *[score] * 25]]),
        Table(
            "W" * 99, ["Text"], [["W" * 200]], [f"Warning {index}: {LONG_NAME * 3}" for index in range(60)]
        ),
        *[Table("Many", ["n"], [[build_count_cell(1)]])] * 60,
    ]


def create_command_inputs():
    """Write the files that `COMMAND_LINES` read, with `UNSAFE_TEXT` in their names and values."""
    create_toy_benchmark(6)
    test_rows = [row | {"script": UNSAFE_TEXT * (row["label"] == "rude")} for row in make_comment_rows(6)]
    write_csv("toy/test.csv", test_rows)
    write_prediction_file("external/a.json", [UNSAFE_TEXT[:59]] * 6, model_name=UNSAFE_TEXT)
    write_prediction_file("external/b.json", make_toy_labels(6), model_name=LONG_NAME)

    write_csv("voted.csv", [row | {UNSAFE_TEXT: row["label"], "b": "kind"} for row in make_comment_rows(9)])
    annotators = json.dumps(["label", UNSAFE_TEXT, "b"], ensure_ascii=False)
    task_section = f'[tasks.t]\nlabels = ["rude", "kind"]\nannotators = {annotators}'
    Path("voted.toml").write_text(f'name = "v"\n[data]\ntest = "voted.csv"\n{task_section}', encoding="utf-8")

    annotated_rows = [
        row | {"script": row["size"] if index % 7 else UNSAFE_TEXT[:40]}
        for index, row in enumerate(make_comment_rows(90))
    ]
    write_csv("checked.csv", annotated_rows)
    Path("paper.toml").write_text(
        '[[steps]]\ncommand = "train"\nname = "5% & more"\nmodel = "majority"\ndata = "toy"\n'
    )


def render_command_outputs(cli):
    """Return the LaTeX output of each of `COMMAND_LINES`."""
    outputs = []
    for index, command_line in enumerate(COMMAND_LINES):
        command_line = re.sub(r"\S+\*", lambda pattern: str(next(Path().glob(pattern[0]))), command_line)
        if command_line.startswith(("predict", "study")):
            outputs.append(cli(f"{command_line} --format latex").out)
        else:
            cli(f"{command_line} --output {index}.tex")
            outputs.append(Path(f"{index}.tex").read_text(encoding="utf-8"))
    return outputs


def compile_document(body):
    """Compile `body` into paper.pdf, and return pdflatex's log."""
    document = f"{PREAMBLE}\\begin{{document}}\n{body}\n\\end{{document}}"
    Path("paper.tex").write_text(document, encoding="utf-8")
    process = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, input=b"")
    log = process.stdout.decode(errors="replace")
    assert process.returncode == 0, log[-2000:]
    return log


def test_command_lines_cover_every_command():
    covered_commands = {command_line.split()[0] for command_line in COMMAND_LINES}
    assert covered_commands | COMMANDS_WITHOUT_LATEX | {"describe"} >= COMMANDS.keys()


@requires_pdflatex
@requires_pdftotext
def test_output_of_all_commands_fits_one_two_column_paper(cli, server):
    server.respond = lambda call: "kind"
    create_command_inputs()
    outputs = render_command_outputs(cli)
    if SHARED_DATA_DIRECTORY.is_dir():
        tiald = SHARED_DATA_DIRECTORY / "tiald"
        results = harness.leaderboard(tiald / "predictions", data=tiald / "stand-in", published=True)
        outputs.append(results.render("latex"))
        assert outputs[-1].count(r"\begin{table*}") == 2
    assert all(r"\label{" in output for output in outputs)
    # Only `harness runs` may print run ids. No other output has hashes, paths or hints.
    paper_source = "".join(output for output in outputs if "Runs in" not in output)
    assert not re.search(r"[0-9a-f]{10}|runs/|external/|-\{\}-(?!flag)[a-z]|harness ", paper_source)

    source = "\n\\clearpage\n".join([*outputs, render_latex_tables(build_edge_case_tables())])
    labels = re.findall(r"\\label\{(.*)\}", source)
    assert len(labels) == len(set(labels)) == source.count(r"\begin{table")
    assert not re.findall("Overfull.*|Float too large.*", compile_document(source))
    text = extract_pdf_text("paper.pdf")
    for expected_text in ("33.3%", "--flag", "[?]", "row129", "task24", "Warning 59"):
        assert expected_text in text


@requires_pdflatex
def test_tex_narrows_the_gaps_of_a_table_that_is_wider_than_estimated():
    bold_count = Cell("8888", value=8888, is_bold=True)
    table = Table("T", ["n", *"abcdefg"], [["a", *[bold_count] * 7]])
    source = render_latex_tables([table])
    assert r"\begin{table}" in source
    assert "Overfull" in compile_document(re.sub(r"\\loop.*\\repeat", "", source))
    assert "Overfull" not in compile_document(source)


@pytest.mark.parametrize(("task_count", "expected_environment"), [(1, "table"), (4, "table*")])
def test_environment_depends_on_the_table_width(task_count, expected_environment):
    scores = [build_percent_cell(0.5, (0.4, 0.6))] * task_count
    table = Table("T", ["Model", *"abcd"[:task_count]], [["gpt-4o", *scores]])
    assert re.search(r"\\begin\{(table\*?)\}", render_latex_tables([table]))[1] == expected_environment


def test_constant_column_moves_into_the_caption():
    score = build_percent_cell(0.5, (0.4, 0.6))
    rows = [[model, "none", score, build_count_cell(3), "–"] for model in ("a", "b")]
    source = render_latex_tables([Table("T", ["Model", "Context", "Score", "Runs", "Cost"], rows)])
    assert r"Model & Score \\" in source
    assert extract_captions(source) == ["T. In every row, Context: none; Runs: 3."]


def test_column_with_an_empty_cell_is_not_constant():
    rows = [
        ["tfidf", "", build_count_cell(1)],
        ["gpt-4o", "0", build_count_cell(2)],
        ["gemma", "0", build_count_cell(3)],
    ]
    assert "Model & Shots & n" in render_latex_tables([Table("T", ["Model", "Shots", "n"], rows)])


def render_leaderboard_label(cli, sample_count, flags=""):
    write_prediction_file("external/a.json", make_toy_labels(sample_count))
    source = cli(
        f"leaderboard external --data {create_toy_benchmark(sample_count)} --format latex {flags}"
    ).out
    [label] = re.findall(r"\\label\{(.*)\}", source)
    return label


def test_label_is_independent_of_system_and_sample_counts(cli):
    first_label = render_leaderboard_label(cli, 6)
    write_prediction_file("external/b.json", make_toy_labels(9, [1]))
    assert first_label == render_leaderboard_label(cli, 9) == "tab:leaderboard:toy-test-split-macro-f1"


def test_top_option_changes_the_label(cli):
    write_prediction_file("external/b.json", make_toy_labels(9, [1]))
    assert render_leaderboard_label(cli, 9, "--top 1") == "tab:leaderboard:toy-test-split-best-macro-f1"


def test_unsupported_characters_get_a_macro_and_a_hint(capsys):
    rows = [["ጸርፊ", build_count_cell(1)], ["ofensão ọ̀", build_count_cell(2)]]
    source = render_latex_tables([Table("T", ["Label", "n"], rows)])
    assert r"\unicodetext{ጸርፊ}" in source
    assert r"ofensão \`{\d{o}}" in source
    assert "XeLaTeX" in source
    assert "XeLaTeX" in capsys.readouterr().err


@pytest.fixture
def results_with_hints():
    notes = [Note("Kept.", "Try it anew."), Note("A: m", path=Path("/home/me/run")), "Use --x is a label."]
    table = Table("Is it?", ["n", "Next"], [[build_count_cell(1), "go"]], notes, hint_columns=["Next"])
    return Results([], [table])


def test_terminal_output_keeps_hints_and_paths(results_with_hints):
    assert "Kept. Try it anew.\nA: m (/home/me/run)" in results_with_hints.render()


def test_markdown_omits_only_paths(results_with_hints):
    markdown = results_with_hints.render("markdown")
    assert "Try it anew" in markdown
    assert "/home" not in markdown


def test_latex_omits_hints_and_paths(results_with_hints):
    source = results_with_hints.render("latex")
    assert extract_captions(source) == ["Is it? Kept. A: m. Use -{}-x is a label."]
    assert "Next" not in source


def test_latex_audit_of_several_runs_omits_the_per_run_tables(cli):
    create_toy_benchmark(6)
    for name in "abcde":
        write_prediction_file(f"external/{name}.json", ["what?", *make_toy_labels(6)[1:]], model_name=name)
    result = cli("audit external --data toy --format latex")
    assert len(extract_captions(result.out)) == 2
    assert "audit that run alone" in result.err
    assert cli("audit external --data toy").out.count("what?") == 5
    assert "what?" in cli("audit external/a.json --data toy --format latex").out
