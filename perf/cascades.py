"""A cascade's score with GPT-4o's published labels replayed on loopback, and its memory on a corpus."""

import os
import random
from argparse import Namespace
from pathlib import Path

import harness as api
from harness.rendering.writers import write_table
from perf.measure import run_benchmarks, time_harness
from tests.helpers import read_csv
from tests.loopback import LoopbackServer

ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FIRST_MODELS = {"tfidf": {"model": "tfidf"}, "frozen": {"model": ENCODER, "frozen": True}}


def measure_textclass(arguments: Namespace) -> None:
    """Print macro-F1 scores. Choose the first-stage model by its validation score."""
    for language in ("en", "ar", "de"):
        data = arguments.data / "textclass" / language
        published = read_csv(data / "predictions/gpt-4o-2024-11-20.csv")
        labels = {
            row["text"].strip(): "Toxic" if row["annotation"] == "1" else "Not Toxic" for row in published
        }
        with LoopbackServer() as server:
            os.environ |= server.environment
            server.respond = lambda call, labels=labels: labels[call.texts[-1].removeprefix("Text: ").strip()]
            common_options = {
                "data": data,
                "runs_dir": arguments.runs or "runs",
                "base_url": f"{server.url}/v1",
            }
            cascades = []
            for name, recipe in FIRST_MODELS.items():
                trained = {**recipe, "data": data, "runs_dir": common_options["runs_dir"]}
                validation_run, first_stage = api.train(**trained, split="validation"), api.train(**trained)
                print(
                    f"{language}, {name}: validation {_format_score(validation_run)}, test "
                    f"{_format_score(first_stage)}"
                )
                for fraction in (0.1, 0.25):
                    cascade = api.run(
                        first_stage.paths[0], escalate="gpt-4o", share=fraction, **common_options
                    )
                    cascades.append((f"{name} at {fraction}", cascade))
                if name == "tfidf":
                    print(f"  {len(server.calls)} calls for both of its cascades")
            single_model_run = api.run("gpt-4o", **common_options)
        print(f"{language}, GPT-4o alone: {_format_score(single_model_run)}")
        for name, cascade in cascades:
            [difference] = api.compare(single_model_run, cascade).records
            low, high = (100 * end for end in difference["ci"])
            print(
                f"  {name}: {_format_score(cascade)}, {100 * difference['delta']:+.1f} [{low:+.1f}, "
                f"{high:+.1f}]"
            )


def _format_score(results: api.Results) -> str:
    return f"{100 * results.records[0]['score']:.1f}"


def measure_million(arguments: Namespace) -> None:
    """Time a million distinct texts, of which a quarter are escalated to a server without latency."""
    data = arguments.data / "textclass/en"
    texts, rng = [row["text"].split() for row in read_csv(data / "train.csv")], random.Random(0)

    def make_row(index: int) -> list[object]:
        start, end = rng.choices(texts, k=2)
        return [index, " ".join([*start[: len(start) // 2], *end[len(end) // 2 :], str(index)])]

    write_table(Path("corpus.csv"), ["id", "text"], map(make_row, range(1_000_000)))
    time_harness(f"train --model tfidf --data {data}")
    [first_stage] = Path("runs").glob("*-tfidf-*")
    with LoopbackServer(keep_calls=False) as server:
        command_line = f"predict --model {first_stage} --escalate gpt-4o --share 0.25 --data corpus.csv"
        print(
            f"predict: {time_harness(command_line, server.environment)}, {len(server.success_times):,} calls"
        )
    print(f"sample: {time_harness('sample --data corpus-labelled.csv --size 300 --output sheet.csv')}")


if __name__ == "__main__":
    run_benchmarks(measure_textclass, measure_million)
