import json
import random
import re
from pathlib import Path

import pytest
from pytest import approx

import harness
from tests.helpers import PROJECT_ROOT, make_comment_rows, parse_sample_index, read_csv, write_csv

ANNOTATORS = ["ann", "bo", "cy", "di"]
TONE_TASK = f'[tasks.tone]\nannotators = {ANNOTATORS}\nlabels = ["rude", "kind"]\n'
ADJUDICATED_TONE_TASK = TONE_TASK + 'column = "label"'
MULTI_LABEL_TASK = (
    '[tasks.kind]\nkind = "multi"\nthreshold = 1\nannotators = ["x", "y"]\nlabels = ["insult", "threat"]\n'
)
SIZE_TASK = '[tasks.size]\ncolumn = "size"\nlabels = ["short", "long"]'
OPPOSITE_LABELS = {"rude": "kind", "kind": "rude"}


def make_annotated_rows(count=90, start=0):
    """Return rows in which each vote is wrong with probability 1/8, so that a few rows are ties."""
    rng, rows = random.Random(start), make_comment_rows(count, start)
    for row in rows:
        label = row["label"]
        row |= {name: OPPOSITE_LABELS[label] if rng.random() < 0.125 else label for name in ANNOTATORS}
    return rows


def make_untied_rows():
    return [row for row in make_annotated_rows() if count_rude_votes(row) != 2]


def make_multi_label_rows():
    return [
        row
        | {"x": "insult, threat" if index % 2 else "none", "y": ["none", "threat", "insult", ""][index % 4]}
        for index, row in enumerate(make_annotated_rows(60))
    ]


def count_rude_votes(row):
    return [row[name] for name in ANNOTATORS].count("rude")


def write_benchmark(tasks=TONE_TASK, columns='id = "id"', path="b.toml", **rows_by_split):
    """Write a benchmark with a CSV file for each split, and return the `agreement` command for it."""
    rows_by_split = rows_by_split or {"test": make_annotated_rows()}
    data = "".join(
        f'{split} = "{write_csv(f"{split}.csv", rows)}"\n' for split, rows in rows_by_split.items()
    )
    Path(path).write_text(f'name = "b"\n[data]\n{data}[columns]\n{columns}\n{tasks}')
    return f"agreement --benchmark {path}"


def write_predictions(path, rows, predict=lambda row: row["label"]):
    return write_csv(path, [{"id": row["id"], "prediction": predict(row)} for row in rows])


def predict_gold_label(messages):
    return "rude" if parse_sample_index(messages[-1]["content"]) % 3 == 0 else "kind"


def predict_threat_in_odd_rows(messages):
    return "threat" if parse_sample_index(messages[-1]["content"]) % 2 else "none"


def get_coefficients(record):
    return {key: record[key] for key in ("n", "alpha", "ci", "fleiss", "cohen")}


def get_annotator_comparisons(record):
    return [system["annotators"] for system in record["systems"]]


@pytest.fixture
def run_with_votes():
    write_benchmark(ADJUDICATED_TONE_TASK)
    [path] = harness.run(predict_gold_label, benchmark="b.toml").paths
    return path


@pytest.fixture
def run_without_votes():
    """A run on the same texts, with another task name, another label order, and row numbers as ids."""
    data = write_csv("plain.csv", make_comment_rows(90)[::-1])
    [path] = harness.run(predict_gold_label, data=data, split="all").paths
    return path


def test_hatecheck_matches_reference_values(cli, shared_data):
    [record] = cli.json("agreement --benchmark hatecheck --data", shared_data / "hatecheck/test.csv")
    assert (record["alpha"], record["fleiss"]) == approx((0.93902, 0.93902), abs=5e-6)
    assert (record["n"], len(record["pairs"]), record["systems"]) == (3728, 40, [])


@pytest.mark.parametrize(("benchmark", "has_annotators"), [("told-br-categories", False), ("b.toml", True)])
def test_told_br_matches_reference_values(cli, shared_data, benchmark, has_annotators):
    alphas = {"homophobia": 0.5411, "obscene": 0.2620, "insult": 0.3600, "racism": 0.2521}
    alphas |= {"misogyny": 0.2987, "xenophobia": 0.3440}
    columns = "".join(f"{label} = {[f'{label}_{n}' for n in (1, 2, 3)]}\n" for label in alphas)
    Path("b.toml").write_text(f'name = "b"\n[tasks.c]\nkind = "multi"\n[tasks.c.annotators]\n{columns}')
    records = cli.json(f"agreement --benchmark {benchmark} --data", shared_data / "told-br-votes/votes.csv")
    assert {record["label"]: record["alpha"] for record in records} == approx(alphas, abs=5e-5)
    assert all((record["cohen"] is not None) == has_annotators for record in records)


def test_default_uses_all_splits_with_their_ties(cli):
    train, test = make_annotated_rows(40, 100), make_annotated_rows()
    [expected] = cli.json(write_benchmark(test=train + test))
    [record] = cli.json(write_benchmark(train=train, test=test))
    assert get_coefficients(record) == get_coefficients(expected)
    assert record["n"] == 130 and not record["lacks_ties"]


def test_cohen_kappa_is_the_mean_over_pairs(cli):
    [record] = cli.json(write_benchmark())
    assert record["cohen"] == approx(sum(pair["kappa"] for pair in record["pairs"]) / 6)


def test_split_slice_equals_split_option(cli):
    command = write_benchmark(train=make_annotated_rows(40, 100), test=make_annotated_rows())
    [sliced], [test_only] = cli.json(command, "--by", "split"), cli.json(command, "--split", "test")
    assert get_coefficients(sliced["slices"]["split"]["test"]) == get_coefficients(test_only)


def test_split_without_votes_adds_no_rows(cli):
    command = write_benchmark(
        ADJUDICATED_TONE_TASK, train=make_comment_rows(20, 100), test=make_annotated_rows()
    )
    assert cli.json(command)[0]["n"] == 90


def test_split_without_votes_is_rejected_when_selected(cli):
    command = write_benchmark(
        ADJUDICATED_TONE_TASK, train=make_comment_rows(20, 100), test=make_annotated_rows()
    )
    assert "lack the columns 'ann'" in cli.error(command, "--split", "train")


def test_carved_split_warns_that_ties_are_excluded(cli):
    command = write_benchmark() + " --data test.csv"
    assert cli.json(command)[0]["n"] == 90
    assert "overstate" in cli(command, "--split", "train").out


def test_slice_equals_filter(cli):
    command = f"{write_benchmark()} {write_predictions('p.csv', make_annotated_rows())}"
    [sliced], [filtered] = cli.json(command, "--by", "script"), cli.json(command, "--where", "script=ge*")
    geez_slice = sliced["slices"]["script"]["geez"]
    assert geez_slice == {key: filtered[key] for key in geez_slice}
    assert filtered["n"] == filtered["systems"][0]["n"] == 45


def test_crossed_columns_give_a_slice_per_combination(cli):
    command = f"{write_benchmark()} {write_predictions('p.csv', make_annotated_rows())}"
    [record] = cli.json(command, "--by", "script,script+size")
    assert len(record["slices"]["script+size"]) == 4


def test_csv_has_a_row_per_slice(cli):
    command = f"{write_benchmark()} {write_predictions('p.csv', make_annotated_rows())}"
    assert cli(command, "--by", "script", "--format", "csv").out.count("\nscript,") == 2


def test_tables_fit_in_80_columns(cli):
    command = f"{write_benchmark()} {write_predictions('p.csv', make_annotated_rows())}"
    assert max(map(len, cli(command, "--by", "script").out.splitlines())) <= 80


def test_alt_test_table_uses_the_published_terms(cli):
    output = cli(write_benchmark(), write_predictions("p.csv", make_annotated_rows())).out
    assert "Winning rate" in output and "Advantage probability" in output


def test_limit_subsamples_the_rows(cli):
    assert cli.json(write_benchmark(), "--limit", 40)[0]["n"] == 40


def test_limit_selects_the_same_rows_for_votes_and_predictions(cli):
    [record] = cli.json(write_benchmark(), write_predictions("p.csv", make_untied_rows()), "--limit", 40)
    assert record["n"] == record["systems"][0]["n"] == record["limit"] == 40


def test_duplicates_in_a_group_do_not_narrow_the_interval(cli):
    rows = make_annotated_rows(30) * 10
    low, high = cli.json(write_benchmark(columns="", test=rows))[0]["ci"]
    clustered_low, clustered_high = cli.json(write_benchmark(columns='group = "id"', test=rows))[0]["ci"]
    assert clustered_high - clustered_low > 2.5 * (high - low)


def make_vote_count_rows():
    return [
        row | {"count": count_rude_votes(row), "fraction": count_rude_votes(row) / 4}
        for row in make_annotated_rows()
    ]


VOTE_COUNT_TASKS = [
    f'[tasks.tone]\ncolumn = "{column}"\nlabels = ["rude", "kind"]\nthreshold = {threshold}\n'
    for column, threshold in (("count", 2), ("fraction", 0.5))
]


@pytest.mark.parametrize("task", VOTE_COUNT_TASKS, ids=["counts", "fractions"])
def test_vote_counts_require_voters(cli, task):
    assert "set `voters`" in cli.error(write_benchmark(task, test=make_vote_count_rows()))


@pytest.mark.parametrize("task", VOTE_COUNT_TASKS, ids=["counts", "fractions"])
def test_vote_counts_give_only_alpha_and_fleiss_kappa(cli, task):
    rows = make_vote_count_rows()
    [expected] = cli.json(write_benchmark(test=rows))
    [record] = cli.json(write_benchmark(task + "voters = 4", test=rows), write_predictions("p.csv", rows))
    assert get_coefficients(record) == get_coefficients(expected) | {"cohen": None}
    assert not record["annotators"]
    [system] = record["systems"]
    assert system["passes"] is None and "annotators" in system["untested"]


@pytest.mark.parametrize("votes", [("rude", "rude", "", ""), ("rude", "", "", "")])
def test_undefined_coefficients_are_null(cli, votes):
    rows = [row | dict(zip(ANNOTATORS, votes, strict=True)) for row in make_comment_rows(3)]
    command = f"{write_benchmark(test=rows)} {write_predictions('p.csv', rows)} --by script --export none.csv"
    output = cli(command, "--format", "json").out
    [record] = json.loads(output)
    assert "NaN" not in output
    assert [record[key] for key in ("alpha", "ci", "fleiss", "cohen")] == [None] * 4
    assert "Undefined" in cli(command).out
    assert read_csv("none.csv") == []


def test_multi_label_task_has_a_record_per_label(cli):
    tone, insult, threat = cli.json(
        write_benchmark(TONE_TASK + MULTI_LABEL_TASK, test=make_multi_label_rows())
    )
    assert tone["label"] is None
    assert (insult["label"], insult["cohen"], threat["cohen"]) == ("insult", approx(-0.5), 1)


def test_task_without_votes_is_skipped_with_a_warning(cli):
    result = cli(write_benchmark(TONE_TASK + SIZE_TASK), "--format", "json")
    assert [record["task"] for record in result.json] == ["tone"]
    assert "'size'" in result.err


def test_task_without_votes_is_rejected_when_selected(cli):
    assert "under `annotators`" in cli.error(write_benchmark(TONE_TASK + SIZE_TASK), "--task", "size")


def test_multi_label_predictions_are_remapped_to_the_label_order(cli):
    rows = make_multi_label_rows()
    command = write_benchmark(TONE_TASK + MULTI_LABEL_TASK + SIZE_TASK, test=rows)
    reordered_task = MULTI_LABEL_TASK.replace('"insult", "threat"', '"threat", "insult"')
    write_benchmark(TONE_TASK + reordered_task, path="reordered.toml", test=rows)
    [run] = harness.run(predict_threat_in_odd_rows, benchmark="reordered.toml", task="kind").paths
    tone, _, threat = cli.json(command, run)
    assert tone["systems"] == []
    assert threat["systems"][0]["advantage_probability"] == 1


def test_alt_test_warns_about_fewer_than_three_annotators(cli):
    command = write_benchmark(MULTI_LABEL_TASK, test=make_multi_label_rows())
    [run] = harness.run(predict_threat_in_odd_rows, benchmark="b.toml").paths
    assert "fewer than three" in cli(command, run).out


def predict_invalid_for_geez(row):
    return "I cannot say" if row["script"] == "geez" else row["label"]


@pytest.mark.parametrize("data_option", ["", "--data test.csv"])
def test_prediction_file_is_tested_on_tied_rows_too(cli, data_option):
    path = write_predictions("p.csv", make_annotated_rows())
    [system] = cli.json(f"{write_benchmark()} {path} {data_option}")[0]["systems"]
    assert (system["n"], system["passes"], system["winning_rate"], system["epsilon"]) == (90, True, 1, 0.1)
    assert system["constant_passes"] is False


@pytest.mark.parametrize("data_option", ["", "--data test.csv"])
def test_invalid_responses_count_against_the_model(cli, data_option):
    write_predictions("valid.csv", make_annotated_rows())
    write_predictions("invalid.csv", make_annotated_rows(), predict_invalid_for_geez)
    _, system = cli.json(f"{write_benchmark()} valid.csv invalid.csv {data_option}")[0]["systems"]
    assert (system["n"], system["invalid"], system["passes"]) == (90, 45, False)


def test_large_epsilon_also_passes_the_majority_baseline(cli):
    path = write_predictions("p.csv", make_annotated_rows(), predict_invalid_for_geez)
    [system] = cli.json(write_benchmark(), path, "--epsilon", "0.9")[0]["systems"]
    assert system["passes"] and system["constant_passes"]


def test_epsilon_accepts_a_preset(cli):
    path = write_predictions("p.csv", make_annotated_rows())
    assert cli.json(write_benchmark(), path, "--epsilon", "experts")[0]["systems"][0]["epsilon"] == 0.2


def test_rows_without_a_prediction_are_excluded_from_the_alt_test(cli):
    [record] = cli.json(write_benchmark(), write_predictions("p.csv", make_untied_rows()[:35]), status=1)
    assert (record["n"], record["systems"][0]["n"], record["systems"][0]["invalid"]) == (90, 35, 0)


def test_too_few_predictions_skip_the_alt_test(cli):
    result = cli(write_benchmark(), write_predictions("p.csv", make_untied_rows()[:29]), status=1)
    assert "no annotator has 30 rows" in result.out


def test_run_supplies_its_stored_votes(cli, run_with_votes):
    [from_run] = harness.agreement(run_with_votes).records
    [from_data] = cli.json("agreement --benchmark b.toml")
    assert get_coefficients(from_run) == get_coefficients(from_data)
    assert from_data["systems"] == []


def test_run_without_votes_is_rejected_without_data(cli, run_without_votes):
    assert "no annotators' votes" in cli.error("agreement", run_without_votes)


def test_runs_are_joined_to_the_votes_of_the_data(cli, run_with_votes, run_without_votes):
    [expected] = harness.agreement(run_with_votes).records
    [record] = cli.json("agreement --benchmark b.toml", run_with_votes, run_without_votes)
    assert get_annotator_comparisons(record) == get_annotator_comparisons(expected) * 2


def test_run_without_votes_is_skipped_in_a_directory(cli, run_with_votes, run_without_votes):
    result = cli("agreement runs --format json")
    assert len(result.json) == 1
    assert f"Skipped: {run_without_votes}" in result.err


def make_rows_with_edited_texts():
    return [row | {"text": row["text"] + "!"} for row in make_annotated_rows()]


def test_run_that_matches_no_row_is_rejected(cli, run_with_votes):
    assert "No sample of" in cli.error(write_benchmark(test=make_rows_with_edited_texts()), run_with_votes)


def test_unmatched_samples_are_excluded_with_a_warning(cli, run_with_votes):
    rows = make_annotated_rows()[:50] + make_rows_with_edited_texts()[50:]
    result = cli(write_benchmark(test=rows), run_with_votes, "--format", "json")
    assert result.json[0]["systems"][0]["n"] == 50
    assert "excluded 40 samples" in result.err


def test_run_with_other_labels_is_rejected(cli, run_with_votes):
    command = write_benchmark(TONE_TASK.replace('"kind"]', '"kind", "mild"]'))
    assert "'mild'" in cli.error(command, run_with_votes)


def test_duplicate_texts_in_a_carved_split_are_joined_to_their_own_votes(cli):
    rows = [
        row | {"text": make_comment_rows(1, index % 60)[0]["text"]}
        for index, row in enumerate(make_annotated_rows(240))
    ]
    command = write_benchmark(columns="", test=rows) + " --data test.csv"
    runs = harness.run(predict_gold_label, benchmark="b.toml", data="test.csv", seeds=2)
    [from_runs], [joined] = harness.agreement(runs).records, cli.json(command, *runs.paths)
    assert from_runs["lacks_ties"] and from_runs["n"] < joined["n"] == 240
    assert get_annotator_comparisons(from_runs) == get_annotator_comparisons(joined)
    assert all(get_annotator_comparisons(from_runs))
    assert len({system["system"] for system in from_runs["systems"]}) == 2


def test_incomplete_run_is_not_tested(cli):
    write_benchmark()
    [run] = harness.run(predict_gold_label, benchmark="b.toml").paths
    manifest = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(manifest | {"complete": False}))
    (run / "records.jsonl").write_text("".join((run / "records.jsonl").read_text().splitlines(True)[:50]))
    [system] = cli.json("agreement", run, status=1)[0]["systems"]
    assert (system["passes"], system["untested"]) == (None, "the run is incomplete")


def test_predictions_can_be_a_column_of_the_data(cli):
    rows = [
        row | {"model": row["label"], "label": "" if count_rude_votes(row) == 2 else row["label"]}
        for row in make_annotated_rows()
    ]
    command = write_benchmark(ADJUDICATED_TONE_TASK, test=rows)
    [record] = cli.json(command, "test.csv", "--data", "test.csv", "--prediction-column", "model")
    assert record["n"] == 90
    assert record["systems"][0]["n"] == sum(bool(row["label"]) for row in rows)


def test_duplicates_in_a_group_do_not_help_a_model_pass(cli):
    rows = [
        row | {"id": f"{row['id']}-{copy}", "thread": row["id"]} | dict.fromkeys(ANNOTATORS, row["label"])
        for row in make_comment_rows(30)
        for copy in range(20)
    ]
    write_predictions(
        "p.csv",
        rows,
        lambda row: OPPOSITE_LABELS[row["label"]] if row["thread"] in ("s0", "s1") else row["label"],
    )
    passes = [
        cli.json(write_benchmark(columns=columns, test=rows), "p.csv")[0]["systems"][0]["passes"]
        for columns in ('id = "id"', 'id = "id"\ngroup = "thread"')
    ]
    assert passes == [True, False]


def test_export_has_the_disputed_rows_of_all_splits(cli):
    train, test = make_annotated_rows(40, 100), make_annotated_rows()
    cli(write_benchmark(train=train, test=test), "--export", "disputed.csv")
    sheet = read_csv("disputed.csv")
    assert list(sheet[0]) == ["split", "id", "text", *ANNOTATORS, "votes", "gold", "decision"]
    columns = ["id", "text", *ANNOTATORS]
    expected = [[row[name] for name in columns] for row in train + test if 0 < count_rude_votes(row) < 4]
    assert [[row[name] for name in columns] for row in sheet] == expected


def test_export_has_no_gold_label_for_a_tie(cli):
    train, test = make_annotated_rows(40, 100), make_annotated_rows()
    cli(write_benchmark(train=train, test=test), "--export", "disputed.csv")
    ties = [
        (row["gold"], row["decision"]) for row in read_csv("disputed.csv") if row["votes"] == "2 rude, 2 kind"
    ]
    assert ties and ties == [("", "")] * sum(count_rude_votes(row) == 2 for row in train + test)


def test_export_prefixes_columns_with_their_task(cli):
    rows = make_multi_label_rows()
    cli(write_benchmark(TONE_TASK + MULTI_LABEL_TASK, test=rows), "--export", "disputed.csv")
    [row] = [row for row in read_csv("disputed.csv") if row["id"] == "s1"]
    assert (row["kind_x"], row["kind_y"], row["kind_votes"]) == (
        rows[1]["x"],
        "threat",
        "insult: 1 yes, 1 no",
    )


def test_export_replaces_an_unedited_export(cli):
    command = write_benchmark() + " --export disputed.csv"
    cli(command)
    expected = read_csv("disputed.csv")
    cli(command)
    assert read_csv("disputed.csv") == expected


def test_export_keeps_an_edited_export(cli):
    command = write_benchmark() + " --export disputed.csv"
    cli(command)
    first_row, *other_rows = read_csv("disputed.csv")
    write_csv("disputed.csv", [first_row | {"decision": "rude"}, *other_rows])
    assert "was edited" in cli.error(command)
    assert read_csv("disputed.csv")[0]["decision"] == "rude"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--epsilon nan", "crowd, experts"),
        ("--epsilon 20", "below 1"),
        ("--export test.csv", "never overwritten"),
        ("--export d.pdf", ".xlsx"),
        ("--split train", "no train split"),
        ("--by mood", "No unique slice"),
        ("--metric accuracy", "unrecognized"),
        ("absent.csv", "Check the path"),
    ],
)
def test_invalid_option_is_rejected(cli, options, expected_message):
    assert expected_message in cli.error(f"{write_benchmark(test=make_annotated_rows(5))} {options}")


def test_benchmark_without_data_is_rejected(cli):
    Path("b.toml").write_text(f'name = "b"\n{TONE_TASK}')
    assert "Give --data" in cli.error("agreement --benchmark b.toml")


def test_command_without_a_source_of_votes_is_rejected(cli):
    assert "name a run" in cli.error("agreement")


def run_documented_examples(cli, page):
    """Write the benchmark of the docs `page` with synthetic data, and return the JSON of each command."""
    Path("votes.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    binary_columns = ["first", "second", "third", "insult_1", "insult_2", "threat_1", "threat_2"]
    rng = random.Random(0)
    rows = [
        {
            "text": f"n{index}",
            "hate_share": index % 6 / 5,
            "targets_1": "gender, religion" if index % 2 else "none",
            "targets_2": "gender" if index % 3 else "none",
        }
        | {name: rng.randrange(2) for name in binary_columns}
        for index in range(40)
    ]
    write_csv("votes.csv", rows)
    write_csv("model.csv", [{"text": row["text"], "prediction": row["first"]} for row in rows])
    return [cli.json(command) for command in re.findall(r"^harness (.*)", page, re.MULTILINE)]


def test_documented_examples_run(cli):
    page = (PROJECT_ROOT / "docs/annotators.md").read_text(encoding="utf-8")
    all_records, exported_records, _ = run_documented_examples(cli, page)
    assert len(all_records) == 6 and exported_records == all_records[:1]
    assert Path("disputed.xlsx").exists()


def test_every_json_key_is_documented(cli):
    page = (PROJECT_ROOT / "docs/annotators.md").read_text(encoding="utf-8")
    _, _, [record] = run_documented_examples(cli, page)
    [system] = record["systems"]
    keys = {*record, *record["pairs"][0], *record["annotators"][0], *system, *system["annotators"][0]}
    assert keys <= set(re.findall(r"`(\w+)`", page))
