"""A small model's macro-F1 gain from nearest examples and calibration, on a sample of each test split."""

from argparse import Namespace
from collections import Counter
from pathlib import Path

import harness
from harness.rendering.writers import write_table
from perf.measure import run_benchmarks
from perf.peers import create_prompt_builder

# Ge'ez takes this tokenizer about three tokens a character.
LIMITS = {"davidson": 200, "fox-news": 200, "told-br": 200, "tigrinya-sentiment": 60}


def _print_comparison(name: str, before: object, after: object, **data: object) -> None:
    [comparison] = harness.compare(before, after, **data).records
    low, high = comparison["ci"]
    print(
        f"{name}: {100 * comparison['a']:.1f} to {100 * comparison['b']:.1f}, "
        f"{100 * comparison['delta']:+.1f} [{100 * low:+.1f}, "
        f"{100 * high:+.1f}], p {comparison['p']:.3f}"
    )


def _write_neighbor_vote(data: Path, limit: int) -> Path:
    """Return a prediction file of each sample's 5-nearest-neighbour vote. The closest breaks a tie."""
    builder = create_prompt_builder(5, data, limit, "nearest")
    rows = range(len(builder.split))
    neighbor_labels = (
        [message["content"] for message in builder.build_messages(row)[-2:0:-2]] for row in rows
    )
    write_table(
        Path("vote.csv"),
        ["prediction"],
        ([Counter(labels).most_common(1)[0][0]] for labels in neighbor_labels),
    )
    return Path("vote.csv")


def measure_gains(arguments: Namespace) -> None:
    for name, limit in LIMITS.items():
        data = {"data": arguments.data / name, "limit": limit}
        fixed, calibrated, nearest = (
            harness.run("smollm2-360m", shots=5, decode="score", **data, **({"select": "fixed"} | overrides))
            for overrides in ({}, {"calibrate": True}, {"select": "nearest"})
        )
        _print_comparison(f"{name}, calibrated", fixed, calibrated)
        print(
            "  ECE",
            *(
                f"{100 * task['ece']:.1f}"
                for run in (fixed, calibrated)
                for task in run.records[0]["tasks"].values()
            ),
        )
        _print_comparison(f"{name}, nearest", fixed, nearest)
        _print_comparison(
            f"{name}, their vote against nearest",
            nearest,
            _write_neighbor_vote(**data),
            **data,
        )


if __name__ == "__main__":
    run_benchmarks(measure_gains)
