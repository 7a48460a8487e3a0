"""In a sweep, a setting applies to the models that support it, and is never ignored silently."""

import pytest

from tests.helpers import create_toy_benchmark

TEMPERATURE_SWEEP = "run --model gpt-4o,claude-haiku-5-5,o3 --data toy --temperature 0"


@pytest.fixture
def trained_run(cli):
    return cli.json(f"train --model tfidf --data {create_toy_benchmark(train=90)}")[0]["path"]


@pytest.mark.parametrize(
    "setting",
    [
        "--context title",
        "--shots 2",
        "--calibrate",
        "--seeds 3",
        "--temperature 0",
        "--prompt single",
        "--select fixed",
    ],
)
def test_trained_run_rejects_unsupported_setting(cli, trained_run, setting):
    assert setting.split()[0] in cli.error(f"run --model {trained_run} --data toy {setting}")


def test_trained_run_in_mixed_sweep_reports_dropped_settings(cli, server, trained_run):
    command = f"run --model {trained_run},gpt-4o --data toy --shots 0,2 --context title --seeds 2"
    trained_record, *prompted_records = cli.json(command)
    assert trained_record["path"] == trained_run
    assert sorted(trained_record["not_applied"]) == ["--context", "--seeds", "--shots"]
    assert [record["not_applied"] for record in prompted_records] == [[]] * 4
    assert "--shots was not applied to tfidf" in cli(command).out


def test_dry_run_reports_dropped_setting(cli, server):
    create_toy_benchmark(3)
    assert "--temperature was not applied to claude-haiku-5-5" in cli(TEMPERATURE_SWEEP, "--dry-run").out


def test_temperature_is_sent_only_to_supporting_models(cli, server):
    create_toy_benchmark(3)
    records = cli.json(TEMPERATURE_SWEEP)
    assert [record["not_applied"] for record in records] == [[], ["--temperature"], ["--temperature"]]
    assert {call.body["model"] for call in server.calls if "temperature" in call.body} == {"gpt-4o"}


def test_dropped_setting_does_not_affect_cache_key(cli, server):
    create_toy_benchmark(3)
    cli(TEMPERATURE_SWEEP)
    cli("run --model claude-haiku-5-5 --data toy")
    assert len(server.calls) == 9


def test_unsupported_setting_is_rejected_despite_cached_responses(cli, server):
    create_toy_benchmark(3)
    cli(TEMPERATURE_SWEEP)
    assert "--temperature" in cli.error("run --model claude-haiku-5-5 --data toy --temperature 0")


def test_train_reports_settings_that_recipe_ignores(cli, trained_run):
    majority_record, tfidf_record = cli.json("train --model majority,tfidf --data toy --epochs 2")
    assert majority_record["not_applied"] == tfidf_record["not_applied"] == ["--epochs"]
    assert tfidf_record["path"] == trained_run
