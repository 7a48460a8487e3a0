"""The results that each benchmark's study published, which `--published` shows for reference."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

PUBLISHED_CITATIONS = {
    "tiald": "Gaim et al. 2025 (arXiv 2505.12116), from the authors' prediction files",
    "davidson": "Dimasss16/nlp-offensive-language-classifier, on the data of Davidson et al. 2017",
}
PUBLISHED_CORRECTION_NOTE = (
    "Corrected: the authors' README halves these sentiment and topic scores, as if a run without them "
    "counted as zero."
)


@dataclass(frozen=True)
class PublishedResult:
    benchmark: str
    model: str
    method: str
    context: str
    macro_f1: Mapping[str | None, float]  # by task, with the overall score under None
    corrected_columns: Sequence[str]  # task names, or "score" for the overall score


def load_published_results(benchmark: str) -> list[PublishedResult]:
    """Return the published results for the benchmark of this name, or an empty list if it has none."""
    if benchmark not in PUBLISHED_CITATIONS:
        return []
    with Path(__file__).with_name(f"published-{benchmark}.csv").open(encoding="utf-8") as file:
        return [_parse_published_row(benchmark, **row) for row in csv.DictReader(file)]


def _parse_published_row(
    benchmark: str, model: str, method: str, context: str, score: str, corrected: str, **task_scores: str
) -> PublishedResult:
    percentages: dict[str | None, str] = {None: score}
    percentages.update(task_scores)
    macro_f1 = {task: round(float(text) / 100, 4) for task, text in percentages.items() if text}
    return PublishedResult(benchmark, model, method, context, macro_f1, corrected.split())


def select_top_published_results(
    results: Sequence[PublishedResult], top_n: int | None
) -> list[PublishedResult]:
    """Return the best `top_n` results, or all for None, in their original order.

    Results without an overall score rank after all others, by the mean of their task scores.
    """

    def get_sort_key(result: PublishedResult) -> tuple[bool, float]:
        if None in result.macro_f1:
            return True, result.macro_f1[None]
        return False, fmean(result.macro_f1.values())

    top_results = sorted(results, key=get_sort_key, reverse=True)[:top_n]
    return [result for result in results if result in top_results]
