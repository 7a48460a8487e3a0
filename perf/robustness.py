"""The score lost to romanised input and evasion, and recovered by augmentation. Nothing is tuned on test."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import harness as api
from perf.measure import run_benchmarks

EVASIONS = ("typos", "leet", "homoglyphs", "spacing")
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure_scripts(arguments: Namespace) -> None:
    mitigations = [{"augment": "romanised"}, {"context": "romanised"}]
    _compare_mitigations(arguments, "tfidf", "tigrinya-sentiment", ["romanised"], mitigations)


def measure_evasion(arguments: Namespace) -> None:
    mitigations = [{"copies": "balanced"}, {"augment": True}, {"augment": EVASIONS}]
    _compare_mitigations(arguments, "tfidf", "davidson", EVASIONS, mitigations)


def measure_encoder(arguments: Namespace) -> None:
    """Augmentation gives five times the rows, so one epoch has more steps than the baseline's three."""
    _compare_mitigations(arguments, ENCODER, "davidson", EVASIONS, [{"augment": EVASIONS, "epochs": 1}])


def measure_smollm2(arguments: Namespace) -> None:
    common_options = _build_common_options(arguments, "davidson", EVASIONS)
    common_options |= {"shots": 5, "select": "fixed", "decode": "score", "limit": 500}
    for calibrate in (False, True):
        _print_robustness(api.run(SMOLLM2, calibrate=calibrate, **common_options))


def _compare_mitigations(
    arguments: Namespace,
    model: str,
    data: str,
    perturbations: Sequence[str],
    mitigations: Sequence[dict[str, object]],
) -> None:
    common_options = _build_common_options(arguments, data, perturbations)
    baseline = api.train(model, **common_options)
    _print_robustness(baseline)
    for mitigation in mitigations:
        mitigated = api.train(model, **common_options, **mitigation)
        _print_robustness(mitigated)
        print(f"{mitigation} minus the plain model, on the same texts; p is not corrected")
        for name, before, after in zip(
            ["clean", *perturbations], baseline.paths, mitigated.paths, strict=True
        ):
            [difference] = api.compare(before, after).records
            low, high = (100 * end for end in difference["ci"])
            print(
                f"  {name}: {100 * difference['delta']:+.1f} [{low:+.1f}, {high:+.1f}], p "
                f"{difference['p']:.3f}"
            )


def _build_common_options(arguments: Namespace, data: str, perturbations: Sequence[str]) -> dict[str, object]:
    return {
        "data": arguments.data / data,
        "perturbation": perturbations,
        "runs_dir": arguments.runs or Path("runs"),
    }


def _print_robustness(results: api.Results) -> None:
    print(api.Results([], [table for table in results.tables if table.title.startswith("Robustness")]))


if __name__ == "__main__":
    run_benchmarks(measure_scripts, measure_evasion, measure_encoder, measure_smollm2)
