import unicodedata
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.commands.study.study_file import read_study
from harness.core.benchmark import Benchmark
from harness.core.config import PERTURBATION_KINDS, DataSpec, PerturbationSpec
from harness.core.serialization import hash_json
from harness.data.dataset import open_dataset
from harness.data.perturbations import (
    WORD_OBFUSCATORS,
    Perturbation,
    load_perturbation,
    parse_perturbation_kind,
    perturb_split,
)
from harness.data.split import Split
from harness.options.sweep import expand_grid
from harness.tasks.gold import GoldLabels
from harness.training.training_data import TrainingData, augment_split, resolve_copy_counts
from tests.data.helpers import load_split
from tests.helpers import PROJECT_ROOT, create_toy_benchmark

OBFUSCATION_KINDS = list(WORD_OBFUSCATORS)
TEXTS = st.text("aeSñ\u0303 \n.😀ሰገ።عيَ@7")
ANY_OBFUSCATION = given(TEXTS, st.sampled_from(OBFUSCATION_KINDS), st.floats(0, 1), st.integers())


def get_scripts(word):
    return {unicodedata.name(letter).split()[0] for letter in word}


@given(
    st.lists(st.sampled_from(["ሰላም", "ንኹሉኹም", "hello", "ação", "привет", "@user"]), min_size=1), st.integers()
)
def test_typos_keep_the_script_of_each_word(words, seed):
    perturbed_words = Perturbation(1, {}).perturb_text(" ".join(words), Random(seed)).split()
    assert list(map(get_scripts, perturbed_words)) == list(map(get_scripts, words))
    assert perturbed_words.count("@user") == words.count("@user")


def test_synonyms_are_read_from_a_custom_file():
    Path("synonyms.txt").write_text("ጽቡቕ; ሰናይ\n", encoding="utf-8")
    perturbation = load_perturbation(PerturbationSpec(1, "synonyms.txt"))
    assert perturbation.perturb_text("ጽቡቕ።", Random(0)) == "ሰናይ።"


@pytest.fixture
def toy_split():
    return load_split("test", data=create_toy_benchmark())


@pytest.fixture
def typos():
    return load_perturbation(PerturbationSpec(0.5))


def test_perturbed_text_is_independent_of_other_rows(toy_split, typos):
    subsample_texts = perturb_split(toy_split.subsample(5), typos, 0).texts
    assert set(subsample_texts) < set(perturb_split(toy_split, typos, 0).texts)


def test_perturbed_text_depends_on_the_seed(toy_split, typos):
    texts = perturb_split(toy_split, typos, 0).texts
    assert texts != toy_split.texts
    assert texts != perturb_split(toy_split, typos, 1).texts


def test_perturbation_keeps_the_fingerprint(toy_split, typos):
    assert perturb_split(toy_split, typos, 0).fingerprint == toy_split.fingerprint


def test_typos_match_those_of_stored_runs():
    demo = open_dataset(DataSpec("demo"))
    perturbation = load_perturbation(PerturbationSpec(0.2))
    perturbed = perturb_split(demo.load_split("test"), perturbation, 3)
    augmented = augment_split(demo.load_split("train"), list(demo.benchmark.tasks), [perturbation], {}, 3)
    assert perturbation.name == "0.2-bae0fe"
    assert hash_json(perturbed.texts)[:12] == "bee754ee9643"
    assert hash_json(augmented.texts)[:12] == "7ce97d3503ef"


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("leet", "1d107! 2ዜጣ 3رب ሰላም"),
        ("homoglyphs", "іdіоt! ጋዤጣ عرب ሸላም"),
        ("spacing", "i d i o t! ጋ ዜ ጣ ع ر ب ሰ ላ ም"),
    ],
)
def test_obfuscation_changes_latin_geez_and_arabic_words(kind, expected):
    perturbation = load_perturbation(PerturbationSpec(1, kind=kind))
    assert perturbation.perturb_text("idiot! ጋዜጣ عرب ሰላም", Random(0)) == expected
    assert perturbation.perturb_text("علي", Random(0)) != "علي"


@pytest.mark.parametrize("kind", OBFUSCATION_KINDS)
def test_obfuscation_skips_mentions_hashtags_links_and_emoji(kind):
    text = " @test #test https://test URL 😀"
    assert load_perturbation(PerturbationSpec(1, kind=kind)).perturb_text(text, Random(0)) == text


@ANY_OBFUSCATION
def test_obfuscation_is_deterministic_for_a_seed(text, kind, rate, seed):
    perturbation = Perturbation(rate, {}, kind)
    assert perturbation.perturb_text(text, Random(seed)) == perturbation.perturb_text(text, Random(seed))


@given(TEXTS, st.sampled_from(OBFUSCATION_KINDS), st.integers())
def test_obfuscation_at_rate_zero_changes_nothing(text, kind, seed):
    assert Perturbation(0, {}, kind).perturb_text(text, Random(seed)) == text


@ANY_OBFUSCATION
def test_obfuscation_neither_drops_characters_nor_detaches_accents(text, kind, rate, seed):
    perturbed = Perturbation(rate, {}, kind).perturb_text(text, Random(seed))
    assert len(perturbed.replace(" ", "")) == len(text.replace(" ", ""))
    assert perturbed.count(" \u0303") == text.count(" \u0303")


@pytest.mark.parametrize("kind", PERTURBATION_KINDS)
def test_kind_is_parsed_from_the_stored_name(kind):
    assert parse_perturbation_kind(load_perturbation(PerturbationSpec(1e-5, kind=kind)).name) == kind


def test_typo_augmentation_oversamples_only_the_minority_class(typos):
    train = load_split("train", data=create_toy_benchmark(train=60))
    augmented = augment_split(train, ["tone"], [typos], {}, 0)
    assert Counter(augmented.gold["tone"].to_stored()) == {0: 40, 1: 40}
    assert augmented.texts[:60] == train.texts
    assert len(set(augmented.texts)) > 75


def test_obfuscation_augmentation_copies_every_class():
    train = load_split("train", data=create_toy_benchmark(train=60))
    perturbations = [Perturbation(1, {}, "spacing"), Perturbation(0, {}, "leet")]
    augmented = augment_split(train, ["tone"], perturbations, {}, 0)
    assert augmented.ids == train.ids * 2
    assert set(augmented.texts[60:]).isdisjoint(train.texts)


def test_row_gets_the_maximum_copy_count_of_its_labels():
    benchmark = Benchmark(name="b", tasks={"t": {"kind": "multi", "columns": ["x", "y"]}})
    gold = GoldLabels(np.array([[1, 1], [0, 1], [0, 0], [1, 1]]), np.array([True, True, True, False]))
    split = Split(benchmark, "train", list("abcd"), list("abcd"), {"t": gold})
    copy_counts = resolve_copy_counts(split, ["t"], [("X", 2), ("y", 1)])
    assert augment_split(split, ["t"], [Perturbation(1, {})], copy_counts, 0).ids[4:] == list("aab")


@pytest.fixture
def davidson_spec():
    """The model spec of the augmented training step in the Davidson study file."""
    step = read_study(PROJECT_ROOT / "studies/davidson.toml", None).steps[2]
    return expand_grid(step.build_options())[0].model


@pytest.fixture(scope="module")
def davidson_dataset(shared_data):
    return open_dataset(DataSpec(data=shared_data / "davidson"))


def test_davidson_study_file_has_the_published_training_settings(davidson_spec):
    config = davidson_spec.training_config
    assert (config.class_weights, config.offsets, config.effective_batch_size) == ("balanced", "none", 32)


def test_davidson_augmentation_gives_the_published_class_sizes(davidson_spec, davidson_dataset):
    train = davidson_dataset.load_split("train")
    perturbations = [load_perturbation(spec) for spec in davidson_spec.augment]
    augmented = augment_split(train, ["offence"], perturbations, dict(davidson_spec.copies_by_label), 42)
    assert (len(train), len(augmented)) == (17_347, 22_263)
    weights = augmented.kinds["offence"].compute_loss_weights(augmented.gold["offence"], 1.0)
    assert weights == pytest.approx([2.4712, 0.5525, 1.2733], abs=1e-4)


def test_davidson_rows_that_leak_into_other_splits_are_not_augmented(davidson_spec, davidson_dataset):
    train = davidson_dataset.load_split("train")
    filtered = TrainingData.from_dataset(davidson_dataset).train
    leaked_counts = Counter(train.gold["offence"].to_stored()) - Counter(filtered.gold["offence"].to_stored())
    assert leaked_counts == {0: 11, 1: 86, 2: 29}
    copy_counts = dict(davidson_spec.copies_by_label)
    assert len(augment_split(filtered, ["offence"], [Perturbation(0, {}, "leet")], copy_counts, 42)) == 22_086
