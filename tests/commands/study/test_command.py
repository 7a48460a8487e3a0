import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

import harness
from tests.commands.study.study_files import (
    CASCADE_STEP,
    LEADERBOARD_STEP,
    RUN_STEP,
    TOP_LEVEL,
    TRAIN_STEP,
    write_paper_study,
)
from tests.helpers import make_comment_rows, read_csv, respond_with_gold_label, write_csv
from tests.loopback import LoopbackServer


def read_tables(directory):
    return {path.name: path.read_bytes() for path in Path(directory, "tables").rglob("*.*")}


class CompletedStudy(NamedTuple):
    directory: Path
    server: LoopbackServer
    records: list
    request_count: int
    tables: dict


@pytest.fixture(scope="module")
def completed_study(tmp_path_factory):
    """A study whose runs directory also has an unrelated run. Its server stays up for the module."""
    with LoopbackServer() as server:
        server.respond = respond_with_gold_label
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.chdir(tmp_path_factory.mktemp("study"))
            monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
            for name, value in server.environment.items():
                monkeypatch.setenv(name, value)
            write_paper_study(
                LEADERBOARD_STEP,
                CASCADE_STEP,
                RUN_STEP,
                TRAIN_STEP,
                {"command": "compare", "a": "tfidf", "b": "llm", "output": "tables/gain.md"},
                {"command": "leaderboard", "output": "tables/main.json"},
                {"command": "report", "output": "tables/report.html"},
            )
            records = harness.study("paper/paper.toml").records
            study = CompletedStudy(
                Path("paper").absolute(), server, records, len(server.calls), read_tables("paper")
            )
            harness.run("gpt-4o", data="paper/toy", runs_dir="paper/runs")
        yield study


def copy_study(study, *excluded_names):
    """Copy `study` to copy/, without its tables and its response cache."""
    ignore = shutil.ignore_patterns("tables", "cache.sqlite*", *excluded_names)
    shutil.copytree(study.directory, "copy", ignore=ignore)


def test_steps_are_reported_in_file_order(completed_study):
    assert [record["command"] for record in completed_study.records][:3] == ["leaderboard", "run", "run"]


def test_study_sends_only_the_requests_of_its_steps(completed_study):
    assert completed_study.request_count == 20 + 4


def test_every_output_is_written_with_display_names(completed_study):
    tables = completed_study.tables
    assert len(tables) == 4
    assert b"GPT-4o" in tables["main.tex"] and b"GPT-4o" in tables["report.html"]
    assert b"TF-IDF" in tables["gain.md"]


def test_copied_study_reproduces_its_outputs_without_an_api_key(completed_study, monkeypatch):
    copy_study(completed_study)
    server = completed_study.server
    monkeypatch.setenv("OPENAI_BASE_URL", server.environment["OPENAI_BASE_URL"])
    request_count = len(server.calls)
    assert len(harness.study("copy/paper.toml").paths) == 3
    assert read_tables("copy") == completed_study.tables
    assert len(server.calls) == request_count


def test_rebuild_reproduces_the_outputs_without_data_or_models(cli, completed_study):
    copy_study(completed_study, "toy", "trained-models")
    cli("study copy/paper.toml --rebuild")
    assert read_tables("copy") == completed_study.tables


def test_rebuild_rejects_a_changed_step(cli, completed_study):
    copy_study(completed_study, "toy", "trained-models")
    study_file = Path("copy/paper.toml")
    study_file.write_text(study_file.read_text().replace("shots = 2", "shots = 3"))
    assert "without --rebuild" in cli.error("study copy/paper.toml --rebuild")


def write_two_run_study():
    """Return the command of a study with 40 requests, of which $0.009 pays for more than 20."""
    return write_paper_study(RUN_STEP, RUN_STEP | {"name": "more", "shots": 3}, LEADERBOARD_STEP)


def test_max_cost_applies_to_the_whole_study(cli, server):
    records = cli.json(f"{write_two_run_study()} --max-cost 0.009", status=1)
    assert 20 < len(server.calls) < 40
    assert sum(record["spent"] for record in records) <= 0.009


def test_incomplete_study_writes_no_tables(cli, server):
    command = write_two_run_study()
    cli(f"{command} --max-cost 0.009", status=1)
    assert "without --rebuild" in cli.error(f"{command} --rebuild")
    assert not Path("paper/tables").exists()


def test_incomplete_study_resumes(cli, server):
    command = write_two_run_study()
    cli(f"{command} --max-cost 0.009", status=1)
    cli(command)
    assert len(server.calls) == 40 and Path("paper/tables/main.tex").exists()


def test_deleted_models_are_retrained_without_new_requests(cli, server):
    command = write_paper_study(TRAIN_STEP, CASCADE_STEP, top_level=f"seeds = 2\n{TOP_LEVEL}")
    cli(command)
    shutil.rmtree("paper/runs/trained-models")
    cli(command)
    assert len(server.calls) == 8


def test_rebuild_selects_runs_by_split_without_the_data_file(cli, server):
    write_csv("paper/mine.csv", make_comment_rows(60))
    command = write_paper_study(
        TRAIN_STEP,
        RUN_STEP,
        RUN_STEP | {"name": "tuning", "split": "validation"},
        {"command": "compare", "a": "baseline", "b": "gpt-4o", "split": "test", "output": "tables/gain.xlsx"},
        top_level='data = "mine.csv"\n',
    )
    cli(command)
    expected = read_tables("paper")
    Path("paper/mine.csv").unlink()
    shutil.rmtree("paper/tables")
    cli(f"{command} --rebuild")
    assert read_tables("paper") == expected != {}


def write_study_with_init_step():
    """Return the command of a study that creates its benchmark file, and labels a corpus."""
    write_csv("paper/mine.csv", make_comment_rows(60))
    write_csv("paper/new.csv", make_comment_rows(40, 700))
    return write_paper_study(
        TRAIN_STEP,
        {"command": "init", "file": "mine.csv", "output": "mine.toml"},
        {"command": "predict", "model": "baseline", "data": "new.csv"},
        {"command": "estimate", "data": "new-labelled.csv", "checked_column": "label"},
        LEADERBOARD_STEP,
        top_level='benchmark = "mine.toml"\n',
    )


def test_dry_run_does_not_execute_an_init_step(cli):
    assert "write the data" in cli(f"{write_study_with_init_step()} --dry-run").out
    assert not Path("paper/mine.toml").exists()


def test_rebuild_skips_steps_that_need_a_corpus(cli):
    command = write_study_with_init_step()
    cli(command)
    expected = read_tables("paper")
    Path("paper/new-labelled.csv").unlink()
    assert "(estimate) is skipped" in cli(f"{command} --rebuild").err
    assert read_tables("paper") == expected


def test_predict_step_does_not_inherit_the_header(cli):
    write_csv("paper/new.csv", [{"text": "you fool", "site": "a"}])
    Path("paper/mine.csv").write_text(
        "".join(f"{row['text']},{row['label']}\n" for row in make_comment_rows(60))
    )
    predict_step = {"command": "predict", "model": "baseline", "data": "new.csv"}
    cli(write_paper_study(TRAIN_STEP, predict_step, top_level='data = "mine.csv"\nheader = "text,label"\n'))
    assert [row["text"] for row in read_csv("paper/new-labelled.csv")] == ["you fool"]


def test_ablate_step_with_a_model_also_reads_its_sources(cli, server):
    ablate_step = {"command": "ablate", "model": "gpt-4o", "context": "title", "sources": "baseline"}
    command = write_paper_study(
        ablate_step | {"output": "tables/context.md"}, TRAIN_STEP | {"context": ["none", "title"]}
    )
    cli(command)
    tables = read_tables("paper")
    assert b"TF-IDF" in tables["context.md"] and b"GPT-4o" in tables["context.md"]
    cli(f"{command} --rebuild")
    assert read_tables("paper") == tables


def test_step_reads_only_the_runs_on_its_data(cli):
    write_csv("paper/other.csv", make_comment_rows(40, 700))
    train_step = {"command": "train", "model": "majority", "data": "other.csv"}
    leaderboard_step = {"command": "leaderboard", "data": "other.csv", "output": "leaderboard.csv"}
    cli(write_paper_study(TRAIN_STEP, train_step, leaderboard_step))
    assert [row["model"] for row in read_csv("paper/leaderboard.csv")] == ["majority"]


def test_predict_step_uses_the_model_of_a_train_step(cli):
    write_csv("paper/other.csv", make_comment_rows(40, 700))
    cli(write_paper_study(TRAIN_STEP, {"command": "predict", "model": "baseline", "data": "other.csv"}))
    assert len(read_csv("paper/other-labelled.csv")) == 40
