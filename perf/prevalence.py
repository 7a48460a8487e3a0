"""The coverage and width of `estimate`'s confidence intervals, and its speed on a million rows."""

import csv
import io
import resource
from argparse import Namespace
from collections.abc import Iterator
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

import harness as api
from harness.commands.prevalence.poisson_sampling import (
    compute_uncertainty_inclusion_probabilities,
    compute_uniform_inclusion_probabilities,
    draw_sequential_poisson_sample,
)
from harness.metrics.prediction_powered import (
    Z_CRITICAL_VALUE,
    AnnotatedSample,
    WeightedProportionSum,
    compute_prevalence_confidence_interval,
    estimate_ppi_prevalence,
    normalize_prevalences,
)
from perf.measure import run_benchmarks, time_harness

TRIAL_COUNT = 1000  # so a rate of 95% has a standard error of 0.7
SIZES = (100, 300)
METHODS = ("random", "uncertain")
# Each model's class separation in standard deviations, and its bias towards the rare class in log-odds.
RARE_MODELS = {"excellent": (5, 0), "good": (3, 0), "weak": (2, 0), "alarmist": (2.5, 3), "useless": (0, 3)}


@dataclass(frozen=True)
class Population:
    """A corpus with known labels. The arrays have shape (labels, rows), except `uncertainty`, (rows,)."""

    name: str
    truth: np.ndarray
    model_labels: np.ndarray
    model_probabilities: np.ndarray
    uncertainty: np.ndarray


class Outcome(NamedTuple):
    """Simulation results. Each value is the worst over the labels."""

    coverage: float
    width_ratio_to_classical: (
        float  # mean width, over that of the same kind of interval from the checked rows alone
    )
    width_ratio_to_wald: float  # relative to p ± 1.96 √(p (1 - p) / n)
    wald_coverage: float  # that formula is for random draws, and under the other kind only sets a width


def _read_column(path: Path, *names: str) -> np.ndarray:
    """Return the first of the columns `names` that the file has."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    name = next(name for name in names if name in rows[0])
    return np.array([row[name] for row in rows])


def _build_population(
    name: str, truth: np.ndarray, model_labels: np.ndarray, uncertainty: np.ndarray
) -> Population:
    labels = np.unique(truth)[:, None]
    return Population(
        name, truth == labels, model_labels == labels, (model_labels == labels) * 1.0, uncertainty
    )


def load_politeness_population(data: Path) -> Population:
    path = data / "politeness/politeness.csv"
    uncertainty = 1 - _read_column(path, "confidence").astype(float)
    return _build_population(
        "politeness", _read_column(path, "human"), _read_column(path, "gpt_4o"), uncertainty
    )


def _iter_model_populations(directory: Path, truth: np.ndarray, *names: str) -> Iterator[Population]:
    """Yield a population per model. A row's uncertainty is the fraction of the other models that disagree."""
    models = {path.stem: _read_column(path, *names) for path in sorted(directory.glob("predictions/*.csv"))}
    all_predictions = np.array(list(models.values()))
    for name, model_labels in models.items():
        yield _build_population(
            f"{directory.name} {name}",
            truth,
            model_labels,
            (all_predictions != model_labels).sum(axis=0) / (len(all_predictions) - 1),
        )


def load_textclass_populations(data: Path, language: str) -> list[Population]:
    directory = data / "textclass" / language
    return list(
        _iter_model_populations(directory, _read_column(directory / "test.csv", "label"), "annotation")
    )


def load_davidson_populations(data: Path) -> list[Population]:
    directory = data / "davidson"
    return list(
        _iter_model_populations(
            directory, _read_column(directory / "test.csv", "label"), "predicted_label", "prediction"
        )
    )


def simulate_rare_class_populations(
    model: str, prevalence: float = 0.05, rows: int = 10_000
) -> list[Population]:
    """Return a synthetic model's labels, its probabilities, and those rescaled to the range 0.4 to 0.6."""
    separation, bias = RARE_MODELS[model]
    truth = np.arange(rows) < prevalence * rows
    scores = np.random.default_rng(0).normal(size=rows) + separation * truth
    log_odds = max(separation, 1) * (scores - separation / 2) + np.log(prevalence / (1 - prevalence)) + bias
    probability = 1 / (1 + np.exp(-log_odds))
    name = f"{prevalence:.0%} class, {model}"
    labels = _build_population(
        f"{name} labels", truth, probability > 0.5, np.minimum(probability, 1 - probability)
    )
    model_probabilities = np.array([1 - probability, probability])
    return [
        labels,
        replace(labels, name=f"{name} probabilities", model_probabilities=model_probabilities),
        replace(
            labels,
            name=f"{name} underconfident probabilities",
            model_probabilities=0.4 + 0.2 * model_probabilities,
        ),
    ]


def _draw_checked_samples(
    population: Population, method: str, size: int, seed: int, annotated_count: int | None = None
) -> AnnotatedSample:
    """Return arrays of shape (trials, labels, `annotated_count`), from sheets of `size` rows."""
    rows, annotated_count = len(population.uncertainty), annotated_count or size
    inclusion_probabilities = compute_uniform_inclusion_probabilities(rows, size)
    if method == "uncertain":
        inclusion_probabilities = compute_uncertainty_inclusion_probabilities(population.uncertainty, size)
    drawn = draw_sequential_poisson_sample(
        inclusion_probabilities, size, np.random.default_rng(seed).random((TRIAL_COUNT, rows))
    )[:, :annotated_count]
    parts = (
        part[:, drawn].swapaxes(0, 1)
        for part in (population.truth, population.model_labels, population.model_probabilities)
    )
    return AnnotatedSample(*parts, inclusion_probabilities[drawn][:, None] * annotated_count / size)


def _estimate_prevalences(population: Population, checked_sample: AnnotatedSample) -> WeightedProportionSum:
    return normalize_prevalences(
        estimate_ppi_prevalence(checked_sample, population.model_probabilities.mean(axis=1))
    )


def _compute_coverage(truth: np.ndarray, low: np.ndarray, high: np.ndarray) -> float:
    return float(((low <= truth) & (truth <= high)).mean(axis=0).min())


def simulate(population: Population, method: str, size: int, annotated_count: int | None = None) -> Outcome:
    checked_sample, truth = (
        _draw_checked_samples(population, method, size, 0, annotated_count),
        population.truth.mean(axis=1),
    )
    low, high = compute_prevalence_confidence_interval(_estimate_prevalences(population, checked_sample))
    classical = estimate_ppi_prevalence(
        replace(checked_sample, model_probabilities=0 * checked_sample.model_probabilities), 0 * truth
    )
    classical_low, classical_high = compute_prevalence_confidence_interval(classical)
    half_width = Z_CRITICAL_VALUE * np.sqrt(
        classical.value * (1 - classical.value) / (annotated_count or size)
    )
    width = (high - low).mean(axis=0)
    return Outcome(
        _compute_coverage(truth, low, high),
        float((width / (classical_high - classical_low).mean(axis=0)).max()),
        float((width / (2 * half_width).mean(axis=0)).max()),
        _compute_coverage(truth, classical.value - half_width, classical.value + half_width),
    )


def simulate_difference(a: Population, b: Population, method: str, size: int) -> tuple[float, float]:
    """Return the coverage of the difference's interval, and the rejection rate at the 5% level."""
    first, second = (
        _estimate_prevalences(population, _draw_checked_samples(population, method, size, seed))
        for seed, population in enumerate((a, b))
    )
    difference = second.subtract(first)
    truth = b.truth.mean(axis=1) - a.truth.mean(axis=1)
    return _compute_coverage(truth, *difference.compute_confidence_interval()), float(
        (difference.compute_p_value()[:, 0] < 0.05).mean()
    )


def _print_coverage_table(
    families: dict[str, list[Population]], sizes: tuple[int, ...], annotated_fraction: float = 1
) -> None:
    print("| Corpus | Checked | Sampling | Coverage | Width / classical | Width / Wald | Wald's coverage |")
    print("|---|--:|---|--:|--:|--:|--:|")
    for (name, populations), size, method in product(families.items(), sizes, METHODS):
        annotated_count = round(size * annotated_fraction)
        outcomes = np.array(
            [simulate(population, method, size, annotated_count) for population in populations]
        ) * [100, 1, 1, 100]
        spans = zip(outcomes.min(axis=0), outcomes.max(axis=0), (1, 3, 3, 1), strict=True)
        cells = (
            " to ".join(dict.fromkeys([f"{low:.{digits}f}", f"{high:.{digits}f}"]))
            for low, high, digits in spans
        )
        print(f"| {name} | {annotated_count} | {method} | {' | '.join(cells)} |")


def measure_coverage(arguments: Namespace) -> None:
    families = {"politeness": [load_politeness_population(arguments.data)]}
    families |= {
        f"textclass {name}": load_textclass_populations(arguments.data, name) for name in ("en", "ar", "de")
    }
    _print_coverage_table(
        families
        | {f"5% class, {model} model": simulate_rare_class_populations(model) for model in RARE_MODELS},
        SIZES,
    )


def measure_hard_cases(arguments: Namespace) -> None:
    real = {
        "politeness": [load_politeness_population(arguments.data)],
        "textclass ar": load_textclass_populations(arguments.data, "ar"),
    }
    print("Three labels, and a rarer class")
    _print_coverage_table(
        {
            "davidson": load_davidson_populations(arguments.data),
            "1% class": simulate_rare_class_populations("good", 0.01),
        },
        SIZES,
    )
    print("\nThe minimum number of annotated rows in a group, and in all")
    _print_coverage_table(
        real
        | {"5% class": simulate_rare_class_populations("good") + simulate_rare_class_populations("alarmist")},
        (20, 30),
    )
    print("\nThe top third of a sheet")
    _print_coverage_table(real, (300,), 1 / 3)


def measure_differences(arguments: Namespace) -> None:
    english, arabic = (load_textclass_populations(arguments.data, name)[3] for name in ("en", "ar"))
    pairs = {
        "politeness, twice": (load_politeness_population(arguments.data),) * 2,
        "textclass en and ar, GPT-4o": (english, arabic),
        "5% and 5%": (
            simulate_rare_class_populations("good")[1],
            simulate_rare_class_populations("alarmist")[0],
        ),
        "1% and 5%": (
            simulate_rare_class_populations("good", 0.01)[1],
            simulate_rare_class_populations("good")[1],
        ),
    }
    print("| Groups | Checked in each | Sampling | Coverage | p < 0.05 |\n|---|--:|---|--:|--:|")
    for (name, pair), size, method in product(pairs.items(), (20, 150), METHODS):
        covered, rejection_rate = simulate_difference(*pair, method, size)
        print(f"| {name} | {size} | {method} | {covered:.1%} | {rejection_rate:.1%} |")


def measure_commands(arguments: Namespace) -> None:
    """Print the coverage through `sample` and `estimate`, on a shuffled, partly annotated corpus."""
    import pandas

    corpus = pandas.read_csv(arguments.data / "politeness/politeness.csv").drop_duplicates("text")[::4]
    human, truth = corpus.set_index("text").human, (corpus.human == "polite").mean()
    for method in METHODS:
        covered = 0
        for seed in range(TRIAL_COUNT):
            sheet = api.sample(corpus, prediction_column="gpt_4o", method=method, seed=seed).to_frame()
            sheet["your_label"] = sheet.text[:200].map(human)
            with redirect_stderr(io.StringIO()):
                low, high = api.estimate(corpus.sample(frac=1), checked=sheet).records[1]["ci"]
            covered += low <= truth <= high
        print(f"{method}: {covered / TRIAL_COUNT:.1%}")


def measure_speed(arguments: Namespace) -> None:
    """Time a million of Davidson's tweets, numbered to tell them apart, with three probabilities each."""
    texts, labels = (
        _read_column(arguments.data / "davidson/test.csv", "text").tolist(),
        ["hate", "rude", "other"],
    )
    rng = np.random.default_rng(0)
    with Path("corpus.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["text", "site", "human", "t_prediction", "t_cause", *(f"t_prob_{x}" for x in labels)]
        )
        for row in range(1_000_000):
            if row % 1000 == 0:  # in small parts, since a child's peak memory starts at its parent's
                probability_rows = rng.dirichlet([0.2, 1, 0.5], 1000).round(6).tolist()
            probabilities = probability_rows[row % 1000]
            label = labels[probabilities.index(max(probabilities))]
            human = label if row % 2999 == 0 else ""
            writer.writerow([f"{texts[row % len(texts)]} {row}", row % 5, human, label, "", *probabilities])
    print(f"corpus.csv: {Path('corpus.csv').stat().st_size / 1e6:.0f} MB")
    _print_timing("sample --data corpus.csv --method uncertain --output sheet.csv")
    with Path("sheet.csv").open(encoding="utf-8", newline="") as file:
        header, *lines = csv.reader(file)
    with Path("sheet.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *([*x[:2], rng.choice(labels), *x[3:]] for x in lines)])
    _print_timing("estimate --data corpus.csv --checked-column human")
    _print_timing("estimate --data corpus.csv --checked sheet.csv")
    _print_timing("estimate --data corpus.csv --checked sheet.csv --by site")


def _print_timing(command_line: str) -> None:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    timing = time_harness(command_line)
    print(
        f"{command_line}: {timing}, {sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before:.2f} "
        "s of CPU"
    )


if __name__ == "__main__":
    run_benchmarks(
        measure_speed, measure_coverage, measure_hard_cases, measure_differences, measure_commands
    )  # speed first, while this process is small
