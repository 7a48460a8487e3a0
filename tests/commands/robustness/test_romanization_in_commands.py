"""Romanisation as a perturbation, an augmentation and a context field."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from harness.core.system import ModelId, System
from harness.data.romanization import _load_uroman, _romanize_segment, get_romanizer_version, romanize_text
from harness.evaluation.evaluator import add_romanizer_version
from harness.prompting.template import ALL_TEMPLATE_NAMES
from tests.commands.robustness.trained_runs import read_training_row_counts
from tests.helpers import create_toy_benchmark, make_comment_rows, make_split, read_csv, read_jsonl, write_csv

OLD_SYSTEM = System(ModelId("m"), "baseline", ("romanised",), romaniser="uroman-0")


@pytest.fixture(scope="module")
def reduced_uroman(tmp_path_factory):
    """The real uroman, with its two largest tables reduced to Arabic and Ge'ez so that it loads quickly."""
    from uroman import Uroman

    data_directory = tmp_path_factory.mktemp("uroman") / "data"
    shutil.copytree(Uroman.default_data_dir(), data_directory)
    for path in (data_directory / "romanization-auto-table.txt", data_directory / "Chinese_to_Pinyin.txt"):
        lines = path.read_text(encoding="utf-8").split("\n")
        kept_lines = [line for line in lines if re.search("[\u0600-\u06ff\u1200-\u137f]", line)]
        path.write_text("\n".join(kept_lines), encoding="utf-8")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Uroman, "default_data_dir", staticmethod(lambda **_: data_directory))
        yield
    _load_uroman.cache_clear()
    _romanize_segment.cache_clear()


def test_system_trained_with_another_romanizer_records_both_versions():
    system = add_romanizer_version(OLD_SYSTEM, make_split([0, 1], 2))
    assert system.romaniser == f"uroman-0, then {get_romanizer_version()}"


def test_romanizer_version_affects_the_system_key_only_with_that_context():
    assert OLD_SYSTEM.key != replace(OLD_SYSTEM, romaniser="uroman-1").key
    assert replace(OLD_SYSTEM, context=()).key == System(ModelId("m"), "baseline").key


def test_declared_context_named_romanised_is_read_from_its_column(cli):
    path = Path(create_toy_benchmark(), "benchmark.toml")
    path.write_text(path.read_text().replace('title = "title"', 'romanised = "title"'))
    assert "On being rude" in cli("prompt --data toy --context romanised").out


def test_only_non_latin_letters_are_romanized(reduced_uroman):
    assert romanize_text("ሰላም። مرحبا ação a\u0303 ❤️ @user") == "salaame. mrhba ação a\u0303 ❤️ @user"


def test_text_on_which_uroman_fails_is_unchanged(reduced_uroman):
    assert romanize_text("分一零分之") == "分一零分之"


def capture_prompt(cli, server, text, flags):
    """Return the texts of the messages that `predict` sends for `text`."""
    cli(f"predict --model gpt-4o --labelled {create_toy_benchmark()} {flags} --text", text)
    return server.calls[-1].texts


def test_romanized_context_follows_the_text_in_every_template(cli, server, reduced_uroman):
    for template in ("single", *ALL_TEMPLATE_NAMES):
        plain_messages = capture_prompt(cli, server, "ሰላም n3", f"--prompt {template}")
        messages = capture_prompt(cli, server, "ሰላም n3", f"--prompt {template} --context romanised")
        expected = [message.replace("n3", "n3\n[In Latin letters: salaame n3]") for message in plain_messages]
        assert messages == expected != plain_messages


def test_latin_text_gets_no_romanized_context(cli, server, reduced_uroman):
    assert capture_prompt(cli, server, "hello n4", "--context romanised")[-1] == "Text: hello n4"


def test_custom_template_can_render_the_romanized_context(cli, server, reduced_uroman):
    Path("custom.jinja").write_text("{{ text }} = {{ context.romanised }}")
    messages = capture_prompt(cli, server, "ሰላም n5", "--prompt custom.jinja --context romanised")
    assert messages[-1] == "ሰላም n5 = salaame n5"


@pytest.fixture
def romanized_runs(cli, reduced_uroman):
    """The clean and the romanised run of a model that was trained with romanised copies."""
    data = create_toy_benchmark(12, 90)
    return cli.json(f"train --model tfidf --data {data} --augment romanised --perturbation romanised")


def test_romanized_perturbation_makes_every_text_ascii(romanized_runs):
    _, perturbed_run = romanized_runs
    samples = read_jsonl(Path(perturbed_run["path"], "samples.jsonl"))
    assert all(sample["text"].isascii() for sample in samples)
    assert perturbed_run["settings"]["perturb"] == f"romanised-{get_romanizer_version()}"


def test_romanized_augmentation_copies_only_non_latin_rows(romanized_runs):
    clean_run, _ = romanized_runs
    non_latin_count = sum(not row["text"].isascii() for row in make_comment_rows(90, 100_000))
    assert read_training_row_counts(clean_run)["with_copies"] == 90 + non_latin_count
    assert clean_run["settings"]["augment"] == f"romanised-{get_romanizer_version()}"


def test_model_trained_with_romanized_context_predicts_new_data(cli, reduced_uroman):
    [run] = cli.json(f"train --model tfidf --data {create_toy_benchmark(12, 90)} --context romanised")
    write_csv("new.csv", [{"text": "you ዓሻ"}, {"text": "ጽቡቕ video"}])
    cli(f"predict --model {run['path']} --data new.csv")
    assert [row["tone_prediction"] for row in read_csv("new-labelled.csv")] == ["rude", "kind"]


def test_ablation_records_the_romanizer_only_at_the_level_that_uses_it(cli, server, reduced_uroman):
    levels = cli.json(
        f"ablate --model gpt-4o --data {create_toy_benchmark(12, 90)} --context romanised --limit 4"
    )
    assert [level["settings"].get("romaniser") for level in levels] == [None, get_romanizer_version()]
