"""How many labels differ from those of float32: SmolLM2-135M, 1,000 Davidson tweets, five fixed shots.

python -m perf.precision --split validation --seeds 0 1 2
"""

import argparse
from itertools import product
from pathlib import Path

from perf.measure import PROJECT_ROOT, format_label_differences, time_and_read_labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        default=PROJECT_ROOT.parent / "shared/data",
        help="the directory of the benchmark data",
    )
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--benchmark", default="davidson")
    parser.add_argument("--split", default="test")
    parser.add_argument("--limit", type=int, default=1000)
    parser.add_argument("--select", default="fixed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--decode", nargs="+", default=["generate", "score"])
    parser.add_argument("--dtype", nargs="+", default=["bfloat16", "int8"])
    arguments = parser.parse_args()
    command = (
        f"run --model transformers:{arguments.model} --data {arguments.data / arguments.benchmark} "
        f"--split {arguments.split} --limit {arguments.limit} --shots 5 --select {arguments.select}"
    )
    for seed, decode in product(arguments.seeds, arguments.decode):
        command_line = f"{command} --seed {seed} --decode {decode}"
        float32_timing, labels = time_and_read_labels(f"{command_line} --dtype float32")
        for dtype in arguments.dtype:
            timing, other_labels = time_and_read_labels(f"{command_line} --dtype {dtype}")
            print(
                f"seed {seed}, {decode}, {dtype}: {format_label_differences(labels, other_labels)}; "
                f"CPU time {timing.cpu_seconds:.0f} s, and {float32_timing.cpu_seconds:.0f} s in float32",
                flush=True,
            )


if __name__ == "__main__":
    main()
