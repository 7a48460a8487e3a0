"""Runs that record no key source, whose examples and perturbations were seeded by row numbers."""

import json
import shutil
import zlib
from pathlib import Path

import pytest

from tests.helpers import make_comment_rows, respond_with_gold_label, write_csv

RUN_COMMAND = "run --data data --shots 2 --model"


def respond_by_examples(call):
    """Return the gold label, or for a third of each model's example sets always "rude"."""
    checksum = zlib.crc32(f"{call.body['model']} {call.texts[:-1]}".encode())
    return "rude" if checksum % 3 == 0 else respond_with_gold_label(call)


def write_splits(get_id):
    """Write the directory `data`. `get_id` takes a row index, and is None for no id column."""
    for name, rows in {"test": make_comment_rows(60), "train": make_comment_rows(30, 1000)}.items():
        rows = [{column: row[column] for column in ("text", "label", "script")} for row in rows]
        if get_id:
            rows = [row | {"id": get_id(index)} for index, row in enumerate(rows)]
        write_csv(f"data/{name}.csv", rows)


@pytest.fixture(params=[None, lambda index: 59 - index], ids=["no ids", "id column"])
def store_run(request, cli, server):
    """A function that stores a run by declaring the row numbers as ids, and then undeclaring them."""
    server.respond = respond_by_examples

    def store(options):
        write_splits(str)
        *_, record = cli.json(f"{RUN_COMMAND} {options} --id-column id")
        for manifest_path in Path("runs").glob("*/run.json"):
            manifest = json.loads(manifest_path.read_bytes())
            manifest["data"]["benchmark"]["columns"]["id"] = None
            manifest_path.write_text(json.dumps(manifest))
        write_splits(request.param)
        server.calls.clear()
        return record

    return store


@pytest.mark.parametrize("options", ["--limit 20", "--limit 5 --select random --perturb --noise 0.5"])
def test_command_reuses_run_with_its_score_and_interval(cli, server, store_run, options):
    server.respond = lambda call: ["rude", "kind"][zlib.crc32(str(call.texts).encode()) % 2]
    record = store_run(f"gpt-4o {options}")
    Path("runs/cache.sqlite").unlink()
    assert cli.json(f"{RUN_COMMAND} gpt-4o {options}")[-1] == record
    assert server.calls == []


def test_command_rebuilds_lost_records_from_cache(cli, server, store_run):
    record = store_run("gpt-4o")
    Path(record["path"], "records.jsonl").unlink()
    assert cli.json(f"{RUN_COMMAND} gpt-4o") == [record]
    assert server.calls == []


def test_predictions_file_keeps_its_score_and_interval(cli, store_run):
    record = store_run("gpt-4o")
    shutil.copy(Path(record["path"], "predictions.json"), "copy.json")
    [expected] = cli.json(f"score {record['path']}")
    [actual] = cli.json("score copy.json --data data")
    assert (actual["score"], actual["score_ci"]) == (expected["score"], expected["score_ci"])


def test_run_ranks_with_new_run_and_keeps_its_intervals(cli, store_run):
    path = store_run("gpt-4o")["path"]
    [expected] = cli.json("leaderboard")
    expected_slices = cli.json(f"score {path} --by script --data data")
    cli(f"{RUN_COMMAND} gpt-4o-mini")
    records = {record["model"]: record for record in cli.json("leaderboard")}
    assert records["gpt-4o"]["data"] == records["gpt-4o-mini"]["data"]
    assert records["gpt-4o"]["score_ci"] == expected["score_ci"]
    slices = cli.json("score runs --by script --data data")
    assert [record for record in slices if record["model"] == "gpt-4o"] == expected_slices


def test_difference_from_new_run_includes_variance_of_both_runs_blocks(cli, store_run):
    stored_record = store_run("gpt-4o")
    [new_record] = cli.json(f"{RUN_COMMAND} gpt-4o-mini")
    paths = stored_record["path"], new_record["path"]
    [forward], [backward] = cli.json("compare", *paths), cli.json("compare", *paths[::-1])
    assert forward["ci"] == pytest.approx([-bound for bound in reversed(backward["ci"])])
    intervals = stored_record["score_ci"], new_record["score_ci"], forward["ci"]
    widths = [upper - lower for lower, upper in intervals]
    assert widths[2] > max(widths[:2])
