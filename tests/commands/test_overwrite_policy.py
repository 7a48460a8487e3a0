"""Every command replaces its own unedited output, but no input and no file that may hold a user's work."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from pathlib import Path

import pytest

import harness
from harness.commands.registry import COMMANDS
from harness.data.readers import open_table
from tests.clips import make_solid_image
from tests.commands.corpora import sample_and_annotate, write_corpus
from tests.helpers import (
    create_toy_benchmark,
    make_comment_rows,
    make_toy_labels,
    read_csv,
    respond_with_gold_label,
    start_cli_process,
    write_csv,
    write_prediction_file,
)
from tests.loopback import make_error_response

RUN = "run --model gpt-4o --data toy"
LEADERBOARD = "leaderboard a.json b.json --data toy"
PREDICT = "predict --model gpt-4o --labelled toy --data toy/test.csv --output out.csv"
PREDICT_NEW = "predict --model gpt-4o --labelled toy --data new.csv --concurrency 1"
PREDICT_NEW_OUTPUT = Path("new-labelled.csv")
OUTPUT_COMMANDS = ["report --output", "audit --export", "score -o"]  # each needs a path appended
USER_CONTENT = "my,notes\n1,2\n"
VOTES_BENCHMARK = """name = "votes"
[data]
test = "votes.csv"
[tasks.tone]
annotators = ["a", "b"]
labels = ["yes", "no"]
values = [1, 0]
"""


def create_predictions(cli):
    create_toy_benchmark(12)
    write_prediction_file("a.json", ["Hm", *make_toy_labels(12)[1:]])
    write_prediction_file("b.json", ["Eh", *make_toy_labels(12, range(5))[1:]])


def create_votes(cli):
    Path("votes.toml").write_text(VOTES_BENCHMARK)
    Path("votes.csv").write_text("text,a,b\none,1,0\ntwo,1,1\nthree,0,0\nfour,0,1\n")
    Path("other.toml").write_text(VOTES_BENCHMARK.replace("votes", "other"))
    Path("other.csv").write_text("text,a,b\nfive,1,0\nsix,1,1\nseven,0,0\n")


def create_runs(cli):
    cli(f"train --model tfidf,majority --data {create_toy_benchmark(12)}")


def create_cascade_members(cli):
    create_toy_benchmark(12)
    for name, model in {"first": "train --model tfidf", "second": "run --model gpt-4o"}.items():
        Path(name).symlink_to(cli.json(f"{model} --data toy")[0]["path"])


def create_corpus(cli):
    sample_and_annotate(cli, write_corpus(100), size=50)


def create_images(cli):
    make_solid_image("green").save("image.jpg")
    write_csv("images.csv", [{"file": "image.jpg"}])


def create_studies(cli):
    create_toy_benchmark(12)
    for name, shots in {"paper": 0, "revised": 2}.items():
        Path(f"{name}.toml").write_text(
            f'data = "toy"\n[[steps]]\ncommand = "run"\nmodel = "gpt-4o"\nshots = {shots}\n'
            '[[steps]]\ncommand = "leaderboard"\noutput = "tables/main.tex"\n'
            '[[steps]]\ncommand = "report"\noutput = "tables/report.html"\n'
        )


@dataclass(frozen=True)
class OutputCase:
    create_inputs: Callable
    template: str  # a command line, with a placeholder for `arguments` or `other_arguments`
    arguments: str
    other_arguments: str  # which give the output different content
    path: str

    @property
    def command(self):
        return self.template.format(self.arguments)

    @property
    def other_command(self):
        return self.template.format(self.other_arguments)


def build_case(create_inputs, command, output, arguments, other_arguments, path=None):
    path = path or output.split()[-1]
    return OutputCase(create_inputs, f"{command} {{}} {output}", arguments, other_arguments, path)


METRICS = ("", "--metric accuracy")
FILES = ("a.json --data toy", "b.json --data toy")
BENCHMARKS = ("--benchmark votes.toml", "--benchmark other.toml")
CASES = [
    build_case(create_predictions, "init", "--output out.toml", "toy/train.csv", "toy/test.csv"),
    build_case(create_predictions, "data", "--output out.md", "--data toy", "--data toy/train.csv"),
    build_case(
        create_images,
        "caption --model gpt-4o --data images.csv --media-column file",
        "--output out.csv",
        "",
        "--column scene",
    ),
    build_case(create_votes, "agreement", "--output out.md", *BENCHMARKS),
    build_case(create_votes, "agreement", "--export out.xlsx", *BENCHMARKS),
    build_case(create_predictions, RUN, "--output out.tex", "", "--shots 2"),
    build_case(create_predictions, "train --model majority --data toy", "--output out.md", *METRICS),
    build_case(create_predictions, "ablate --model gpt-4o --data toy", "--output out.json", *METRICS),
    build_case(create_runs, "ensemble runs --data toy", "--output out.md", *METRICS),
    build_case(create_runs, "runs", "--output out.txt", "--runs-dir runs", "--runs-dir toy/../runs"),
    build_case(create_predictions, "score", "--output out.csv", *FILES),
    build_case(create_predictions, "score", "--output-file out.json", *FILES),
    build_case(create_predictions, "audit", "--output out.md", *FILES),
    build_case(create_predictions, "audit", "--export out.csv", *FILES),
    build_case(create_predictions, "compare a.json b.json --data toy", "--output out.html", *METRICS),
    build_case(
        create_cascade_members,
        "compare first second --cascade",
        "--figures f",
        *METRICS,
        "f/cascade-share.png",
    ),
    build_case(create_predictions, LEADERBOARD, "--output out.xlsx", *METRICS),
    build_case(create_predictions, "report", "--output out.html", *FILES),
    build_case(create_predictions, "report", "--figures f", *FILES, "f/scores.pdf"),
    build_case(
        create_predictions,
        "predict --model gpt-4o --labelled toy",
        "--output out.csv",
        "--data toy/test.csv",
        "--data toy/validation.csv",
    ),
    build_case(create_corpus, "sample --data corpus.csv --size 40", "--output out.csv", "", "--seed 1"),
    build_case(
        create_corpus, "estimate --data corpus.csv --checked sheet.csv", "--output out.md", "", "--by site"
    ),
    build_case(create_studies, "study", "", "paper.toml", "revised.toml", "tables/main.tex"),
    build_case(create_studies, "study", "", "paper.toml", "revised.toml", "tables/report.html"),
]


@pytest.fixture(autouse=True)
def answering_server(isolated_environment, server):
    server.respond = lambda call: "A green field." if call.images else respond_with_gold_label(call)


@pytest.fixture(params=CASES, ids=lambda case: f"{case.template.split()[0]}-{case.path}")
def case(request, cli):
    request.param.create_inputs(cli)
    return request.param


@pytest.fixture
def predictions(cli):
    create_predictions(cli)


def assert_refused(cli, command, path, cause):
    content = Path(path).read_bytes()
    assert f"{path} is kept because it {cause}" in cli.error(command)
    assert Path(path).read_bytes() == content


def run_without_changing(cli, command, path, status=2):
    """Run `command`, assert that the file at `path` is unchanged, and return stderr."""
    content = Path(path).read_bytes()
    result = cli(command, status=status)
    assert Path(path).read_bytes() == content
    return result.err


def append_note(path):
    with Path(path).open("a") as file:
        file.write("Check this.\n")


def delete_state_directory():
    shutil.rmtree(os.environ["XDG_STATE_HOME"])


def delete_receipts():
    delete_state_directory()
    shutil.rmtree("runs/.outputs", ignore_errors=True)


def test_cases_cover_every_output_option():
    declared_flags = {
        (command.cli_name, f"--{field.name.replace('_', '-')}")
        for command in COMMANDS.values()
        for field in fields(command.options_class)
        if field.name in ("output", "output_file", "export", "figures")
    }
    covered_flags = {(case.template.split()[0], word) for case in CASES for word in case.template.split()}
    assert declared_flags <= covered_flags


def test_unedited_output_is_replaced(cli, case):
    cli(case.command)
    content = Path(case.path).read_bytes()
    cli(case.other_command)
    assert Path(case.path).read_bytes() != content


def test_edited_output_is_kept(cli, server, case):
    cli(case.command)
    append_note(case.path)
    server.calls.clear()
    assert_refused(cli, case.other_command, case.path, "was edited")
    assert not server.calls


def test_foreign_file_is_kept(cli, server, case):
    Path(case.path).parent.mkdir(exist_ok=True)
    Path(case.path).write_text(USER_CONTENT)
    server.calls.clear()
    assert_refused(cli, case.command, case.path, "may hold your work")
    assert not server.calls


def test_identical_output_needs_no_receipt(cli, case):
    cli(case.command)
    content = Path(case.path).read_bytes()
    delete_receipts()
    cli(case.command)
    assert Path(case.path).read_bytes() == content


def test_notes_in_an_agreement_export_are_kept(cli):
    create_votes(cli)
    command = "agreement --benchmark votes.toml --export disputed.csv"
    cli(command)
    content = Path("disputed.csv").read_text().replace("text,", "text,notes,")
    Path("disputed.csv").write_text(
        content.replace("one,", "one,ask again,").replace("four,", "four,unclear,")
    )
    assert_refused(cli, command, "disputed.csv", "was edited")
    assert [row["notes"] for row in read_csv("disputed.csv")] == ["ask again", "unclear"]


def test_deleted_last_row_counts_as_an_edit(cli):
    create_votes(cli)
    command = "agreement --benchmark votes.toml --export disputed.csv"
    cli(command)
    write_csv("disputed.csv", read_csv("disputed.csv")[:-1])
    assert_refused(cli, command, "disputed.csv", "was edited")


def test_output_without_receipt_may_be_extended(cli, predictions):
    cli("audit a.json --data toy --export out.csv")
    delete_receipts()
    cli("audit a.json b.json --data toy --export out.csv")
    assert [row["answer"] for row in read_csv("out.csv")] == ["Hm", "Eh"]


def test_refusal_names_the_option(cli, predictions):
    Path("out.csv").write_text(USER_CONTENT)
    assert cli.error("audit a.json --data toy --export out.csv").endswith("another path with --export.")


def test_one_edited_figure_keeps_all_figures(cli, predictions):
    cli("report a.json --data toy --figures figures")
    append_note("figures/class-f1.png")
    contents = {path: path.read_bytes() for path in Path("figures").iterdir()}
    assert_refused(cli, "report b.json --data toy --figures figures", "figures/class-f1.png", "was edited")
    assert {path: path.read_bytes() for path in Path("figures").iterdir()} == contents


def test_foreign_file_is_kept_before_training(cli, predictions):
    Path("out.md").write_text(USER_CONTENT)
    assert_refused(cli, "train --model majority --data toy --output out.md", "out.md", "may hold your work")
    assert not Path("runs").exists()


@pytest.mark.parametrize("command", [f"{RUN} --output out.csv", PREDICT])
def test_file_created_during_the_command_is_kept(cli, server, predictions, command):
    def respond_and_write(call):
        Path("out.csv").write_text(USER_CONTENT)
        return respond_with_gold_label(call)

    server.respond = respond_and_write
    assert "out.csv is kept" in cli.error(command)
    assert Path("out.csv").read_text() == USER_CONTENT


def test_table_does_not_replace_model_answers(cli, predictions):
    cli(PREDICT)
    assert_refused(cli, f"{LEADERBOARD} --output out.csv", "out.csv", "has 12 rows answered by a model")


def test_sheet_with_copied_answers_is_kept(cli):
    create_corpus(cli)
    cli("sample --data corpus.csv --size 60 --checked sheet.csv --output more.csv")
    assert_refused(cli, "sample --data corpus.csv --size 60 --output more.csv", "more.csv", "may hold")


def test_run_replaces_the_output_of_its_dry_run(cli, predictions):
    cli(f"{RUN} --output out.md --dry-run")
    assert "Macro-F1" not in Path("out.md").read_text()
    cli(f"{RUN} --output out.md")
    assert "Macro-F1" in Path("out.md").read_text()


def test_moved_output_is_replaced(cli, predictions):
    cli(f"{LEADERBOARD} --output tables/out.md")
    Path("tables").rename("moved")
    cli(f"{LEADERBOARD} --top 1 --output moved/out.md")
    assert "the best 1 of 2" in Path("moved/out.md").read_text()


def test_project_copied_to_another_machine_is_updated(cli, monkeypatch):
    Path("original").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("original")
        create_studies(cli)
        cli("study paper.toml")
    shutil.copytree("original", "copy")
    delete_state_directory()
    cli("study copy/revised.toml")
    assert Path("copy/tables/main.tex").read_text() != Path("original/tables/main.tex").read_text()


def test_reproduced_output_gets_a_receipt(cli, predictions):
    cli(f"{LEADERBOARD} --output out.md")
    delete_receipts()
    cli(f"{LEADERBOARD} --output out.md")
    cli(f"{LEADERBOARD} --top 1 --output out.md")
    assert "the best 1 of 2" in Path("out.md").read_text()


def test_converted_line_endings_are_not_an_edit(cli, predictions):
    cli(f"{LEADERBOARD} --output out.tex")
    content = Path("out.tex").read_bytes()
    Path("out.tex").write_bytes(content.replace(b"\n", b"\r\n"))
    cli(f"{LEADERBOARD} --output out.tex")
    assert Path("out.tex").read_bytes() == content


@pytest.fixture
def output_of_version_0_2(predictions):
    """An output of `predict`, with the receipt that version 0.2.0 wrote for it."""
    content = write_csv("out.csv", make_comment_rows(12)).read_bytes()
    key = hashlib.sha256(json.dumps(str(Path("out.csv").resolve())).encode()).hexdigest()[:16]
    Path("runs/.outputs").mkdir(parents=True)
    receipt = {"sha256": hashlib.sha256(content).hexdigest(), "answered": 12}
    Path(f"runs/.outputs/{key}.json").write_text(json.dumps(receipt))


def test_earlier_receipt_allows_replacement(cli, output_of_version_0_2):
    cli(PREDICT)
    assert [row["tone_prediction"] for row in read_csv("out.csv")] == make_toy_labels(12)


def test_earlier_receipt_protects_answered_rows(cli, output_of_version_0_2):
    assert "has 12 answered rows, and this command would leave 3" in cli.error(f"{PREDICT} --limit 3")


def test_unwritable_runs_directory_uses_the_state_directory(cli):
    create_runs(cli)
    Path("runs/.outputs").touch()  # Unlike a permission, this also stops root.
    cli("leaderboard --output out.md")
    cli("leaderboard --top 1 --output out.md")
    assert "the best 1 of 2" in Path("out.md").read_text()


def test_output_is_written_without_any_receipt_directory(cli, predictions):
    Path(os.environ["XDG_STATE_HOME"]).touch()
    assert "Set XDG_STATE_HOME" in cli(f"{LEADERBOARD} --output out.md").err
    assert "Macro-F1" in Path("out.md").read_text()


def test_corrupt_receipts_are_ignored(cli, predictions):
    cli(f"{LEADERBOARD} --output out.md")
    for receipt_path in Path(os.environ["XDG_STATE_HOME"]).rglob("*.json"):
        receipt_path.write_text("[")
    assert_refused(cli, f"{LEADERBOARD} --top 1 --output out.md", "out.md", "may hold your work")


def test_output_is_the_only_new_file(cli, predictions):
    existing_paths = set(Path().rglob("*"))
    cli(f"{LEADERBOARD} --output out.md")
    assert set(Path().rglob("*")) - existing_paths == {Path("out.md")}


def test_concurrent_commands_replace_each_others_output(predictions):
    def write_scores(source):
        return harness.score(source, data="toy", output="out.json").render("json") + "\n"

    with ThreadPoolExecutor(4) as executor:
        contents = set(executor.map(write_scores, ["a.json", "b.json"] * 6))
    assert Path("out.json").read_text() in contents


def test_empty_file_is_replaced(cli, predictions):
    Path("out.md").touch()
    cli(f"{LEADERBOARD} --output out.md")
    assert "Macro-F1" in Path("out.md").read_text()


def test_symbolic_link_is_written_through(cli, predictions):
    Path("link.md").symlink_to("target.md")
    cli(f"{LEADERBOARD} --output link.md")
    cli(f"{LEADERBOARD} --top 1 --output link.md")
    assert Path("link.md").is_symlink()
    assert "the best 1 of 2" in Path("target.md").read_text()


def test_piped_standard_output_is_rejected(predictions):
    process = start_cli_process("score a.json --data toy -o /dev/stdout")
    stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (2, "")
    assert "Specify a regular file" in stderr


def test_named_pipe_is_not_replaced(cli):
    cli(f"train --model majority --data {create_toy_benchmark()}")
    os.mkfifo("pipe")
    assert "device" in cli.error("score -o pipe")
    assert Path("pipe").is_fifo()


def test_dry_run_keeps_existing_output(cli):
    command = f"run --model gpt-4o --data {create_toy_benchmark(5)} --output main.tex"
    cli(command)
    stderr = run_without_changing(cli, f"{command} --dry-run", "main.tex", status=0)
    assert "main.tex is not overwritten" in stderr


@pytest.mark.parametrize("filename", ["invalid.csv", "invalid.json", "invalid.xlsx", "invalid.parquet"])
def test_export_without_rows_is_replaced(cli, server, filename):
    cli(f"train --model majority --data {create_toy_benchmark(5)}")
    cli(f"audit --export {filename}")
    server.respond = lambda call: "Hm"
    cli(RUN)
    for _ in range(2):
        cli(f"audit --export {filename}")
    assert len([*open_table(Path(filename), []).read_rows()]) == 5


def test_notes_in_an_audit_export_are_kept(cli, server):
    server.respond = lambda call: "Hm"
    cli(f"run --model gpt-4o --data {create_toy_benchmark(5)}")
    cli("audit --export invalid.csv")
    write_csv("invalid.csv", [row | {"note": "a refusal"} for row in read_csv("invalid.csv")])
    assert_refused(cli, "audit --export invalid.csv", "invalid.csv", "was edited")


# Inputs


@pytest.mark.parametrize("command", OUTPUT_COMMANDS)
def test_data_file_is_kept_under_any_path(cli, command):
    cli(f"train --model majority --data {write_csv('mine.csv', make_comment_rows(60))}")
    Path("link.csv").symlink_to("mine.csv")
    Path("hard.csv").hardlink_to("mine.csv")
    for path in ("mine.csv", "./runs/../mine.csv", "link.csv", "hard.csv"):
        assert "never overwritten" in run_without_changing(
            cli, f"{command} {path} --data mine.csv", "mine.csv"
        )


@pytest.mark.parametrize("command", OUTPUT_COMMANDS)
@pytest.mark.parametrize("path", ["toy/train.csv", "toy/benchmark.toml", "external.json"])
def test_benchmark_and_prediction_files_are_kept(cli, command, path):
    create_toy_benchmark()
    write_prediction_file("external.json", make_toy_labels(30))
    name, output_flag = command.split()
    for data_option in ("--data toy", "--benchmark toy/benchmark.toml"):
        command_line = f"{name} external.json {data_option} {output_flag} {path}"
        assert "never overwritten" in run_without_changing(cli, command_line, path)


@pytest.mark.parametrize("command", OUTPUT_COMMANDS)
def test_run_files_and_cache_are_kept(cli, command):
    run_directory = cli.json(f"run --model gpt-4o --data {create_toy_benchmark()}")[0]["path"]
    for path in (f"{run_directory}/records.jsonl", f"{run_directory}/run.json", "runs/cache.sqlite"):
        assert "never overwritten" in run_without_changing(cli, f"{command} {path}", path)


@pytest.mark.parametrize("command", ["audit --export", "score -o", "audit --output"])
def test_data_file_absent_from_options_is_kept(cli, command):
    cli(f"train --model majority --data {write_csv('mine.csv', make_comment_rows(60))}")
    assert "never overwritten" in run_without_changing(cli, f"{command} mine.csv", "mine.csv")


def test_labelled_data_of_predict_is_kept(cli):
    create_toy_benchmark()
    write_csv("new.csv", make_comment_rows(5, 600))
    stderr = run_without_changing(cli, f"{PREDICT_NEW} --output toy/train.csv", "toy/train.csv")
    assert "never overwritten" in stderr


# Outputs of `predict`


@pytest.fixture
def predict_output(cli):
    """Label the 20 rows of new.csv, which writes PREDICT_NEW_OUTPUT."""
    create_toy_benchmark()
    write_csv("new.csv", [{"text": row["text"]} for row in make_comment_rows(20, 600)])
    cli(PREDICT_NEW)


@pytest.fixture(params=[True, False], ids=["with receipts", "without receipts"])
def has_receipts(request, predict_output):
    """Whether the receipts and cached responses of `predict_output` still exist."""
    if not request.param:
        shutil.rmtree("runs")
        delete_state_directory()
    return request.param


def test_failed_rows_do_not_replace_answered_rows(cli, server, has_receipts):
    server.respond = lambda call: make_error_response(401)
    expected_status = 1 if has_receipts else 2
    assert "kept" in run_without_changing(
        cli, f"{PREDICT_NEW} --shots 2", PREDICT_NEW_OUTPUT, expected_status
    )


def test_limit_does_not_truncate_existing_output(cli, server, has_receipts):
    assert "--output" in run_without_changing(cli, f"{PREDICT_NEW} --limit 3", PREDICT_NEW_OUTPUT)
    assert len(server.calls) == 20


def test_corrected_labels_are_kept(cli, has_receipts):
    rows = read_csv(PREDICT_NEW_OUTPUT)
    write_csv(PREDICT_NEW_OUTPUT, [rows[0] | {"tone_prediction": "kind"}, *rows[1:]])
    assert "edited" in run_without_changing(cli, PREDICT_NEW, PREDICT_NEW_OUTPUT)


def test_longer_input_replaces_reproduced_output(cli, has_receipts):
    cli(PREDICT_NEW)
    write_csv("new.csv", [{"text": row["text"]} for row in make_comment_rows(25, 600)])
    cli(PREDICT_NEW)
    assert len(read_csv(PREDICT_NEW_OUTPUT)) == 25


def test_complete_output_of_other_model_replaces_unedited_output(cli, server, predict_output):
    server.respond = lambda call: "kind"
    cli(PREDICT_NEW.replace("gpt-4o", "gpt-4.1"))
    assert {row["tone_prediction"] for row in read_csv(PREDICT_NEW_OUTPUT)} == {"kind"}


def test_foreign_file_is_refused_before_any_request(cli, server, predict_output):
    Path("notes.csv").write_text(USER_CONTENT)
    assert_refused(cli, f"{PREDICT_NEW} --shots 2 --output notes.csv", "notes.csv", "may hold your work")
    assert len(server.calls) == 20
