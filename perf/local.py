"""Local models on the CPU with five shots, in the format that `--dtype auto` gives. Each figure is a ratio.

`generate`, `score`, `rotate`, `unshared` and `int8` take --model, --benchmark and --samples.
`geez` and `large` repeat three of them on Ge'ez text and on a larger model, with fewer samples.
"""

import tempfile
import time
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from harness.core.config import ModelSpec
from harness.core.hardware import resolve_dtype
from harness.core.protocols import ModelConfig
from harness.inference.model_registry import open_model
from harness.inference.request_queue import build_request_queues
from harness.inference.requests import RequestPlan, TaskRequestBuilder
from harness.inference.response_cache import ResponseCache
from harness.providers.engine.batching import count_unshared_tokens, find_common_prefix
from perf.measure import Timing, format_label_differences, run_benchmarks, time_and_read_labels
from perf.peers import (
    MAX_TOKENS,
    create_prompt_builder,
    start_llama_server,
    time_lm_eval_on_transformers,
    write_lm_eval_task,
)

SMALL_MODEL, LARGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GEEZ = "tigrinya-sentiment"
DTYPE = resolve_dtype("auto")


class Case(NamedTuple):
    model: str
    data: Path
    samples: int
    select: str = "fixed"

    @property
    def flags(self) -> str:
        selection_flags = f"--data {self.data} --limit {self.samples} --select {self.select}"
        return f"{selection_flags} --shots 5 --max-tokens {MAX_TOKENS}"

    def __str__(self) -> str:
        return f"{Path(self.model).name}, {self.samples:,} of {self.data.name}, {self.select}"


def _build_case(arguments: Namespace, samples: int = 1000, select: str = "fixed") -> Case:
    return Case(arguments.model, arguments.data / arguments.benchmark, arguments.samples or samples, select)


@cache
def _time_harness_run(case: Case, dtype: str) -> tuple[Timing, dict[str, str]]:
    timing, labels = time_and_read_labels(
        f"run --model transformers:{case.model} {case.flags} --dtype {dtype}"
    )
    print(f"{case}: harness in {dtype} {timing}")
    return timing, labels


def _compute_llama_speedup(arguments: Namespace, case: Case) -> float:
    """Return the speedup of a whole harness process over a llama-server that is already loaded."""
    harness_timing, labels = _time_harness_run(case, DTYPE)
    # Each slot computes the prefix for itself, which would dominate with few samples.
    slots = 16 if case.samples >= 500 or case.select != "fixed" else 4
    context = 4096 if case.data.name == GEEZ else 1024
    with start_llama_server(arguments.llama, case.model, torch.get_num_threads(), slots, context) as url:
        peer_timing, other_labels = time_and_read_labels(
            f"run --model peer --base-url {url} --concurrency {slots} {case.flags}"
        )
    print(
        f"{case}: llama-server with {slots} slots {peer_timing.seconds:.2f} s; "
        f"{format_label_differences(labels, other_labels)}"
    )
    return peer_timing.seconds / harness_timing.seconds


def _measure_matmul_flops() -> float:
    """Return the peak floating-point operations per second of matrix multiplication, over three sizes."""
    rates = []
    for size, _ in product((1024, 2048, 4096), range(3)):
        left, right = torch.randn(2, size, size, dtype=getattr(torch, DTYPE))
        started = time.perf_counter()
        left @ right.T
        rates.append(2 * size**3 / (time.perf_counter() - started))
    return max(rates)


def measure_generate(arguments: Namespace) -> None:
    print(f"generate: {_compute_llama_speedup(arguments, _build_case(arguments)):.2f}x llama-server")


def measure_score(arguments: Namespace) -> None:
    """Time scoring after the model is loaded, including tokenization and caching."""
    case = _build_case(arguments)
    prompted_model = open_model(
        ModelSpec(f"transformers:{case.model}", ModelConfig(decode="score", dtype=DTYPE))
    )
    builder = TaskRequestBuilder(
        prompted_model, create_prompt_builder(5, case.data, case.samples), 0, "score"
    )
    with tempfile.TemporaryDirectory() as runs_directory:
        [queue] = build_request_queues(
            [RequestPlan(prompted_model, 0, [builder]).build_requests()], ResponseCache(Path(runs_directory))
        )
        model, requests = prompted_model.provider, list(queue.iter_requests())
        model.load()
        parameter_count = sum(weight.numel() for weight in model.engine._decoder.module.layers.parameters())
        started = time.perf_counter()
        for request, response in model.answer(requests):
            queue.store_response(request.key, response)
        seconds = time.perf_counter() - started
    prompts = model.chat_formatter.encode([request.messages for request in requests])
    peak_flops = _measure_matmul_flops()
    print(
        f"{case}: {len(prompts) / seconds:.1f} samples/s; the CPU does {peak_flops / 1e9:.0f} GFLOP/s in "
        f"{DTYPE}"
    )
    counted_once = {
        "the prefix": sum(map(len, prompts)) - len(find_common_prefix(prompts)) * (len(prompts) - 1),
        "every shared prefix": sum(count_unshared_tokens(sorted(prompts))),
    }
    for description, tokens in counted_once.items():
        efficiency = 2 * parameter_count * tokens / peak_flops / seconds
        print(
            f"score: {efficiency:.0%} of the matrix-product limit, counting {description} once "
            f"({tokens:,} tokens)"
        )


def measure_rotate(arguments: Namespace) -> None:
    fixed, _ = _time_harness_run(_build_case(arguments), DTYPE)
    rotated, _ = _time_harness_run(_build_case(arguments, select="rotate"), DTYPE)
    print(f"rotate: {rotated.seconds / fixed.seconds:.2f}x the time of fixed")


def measure_unshared(arguments: Namespace) -> None:
    """Time the selection strategies that give each sample its own examples."""
    for select in ("random", "nearest"):
        case = _build_case(arguments, 100, select)
        llama_speedup = _compute_llama_speedup(arguments, case)
        write_lm_eval_task(select, 5, data=case.data, limit=case.samples, select=select)
        peer_timing = time_lm_eval_on_transformers(arguments.peers, case.model, DTYPE, select)
        harness_timing, _ = _time_harness_run(case, DTYPE)
        print(f"{case}: lm-eval {peer_timing}")
        print(
            f"{select}: {llama_speedup:.2f}x llama-server, "
            f"{peer_timing.seconds / harness_timing.seconds:.2f}x lm-eval"
        )


def measure_int8(arguments: Namespace) -> None:
    float_timing, labels = _time_harness_run(_build_case(arguments), DTYPE)
    int8_timing, other_labels = _time_harness_run(_build_case(arguments), "int8")
    print(
        f"int8: {float_timing.seconds / int8_timing.seconds:.2f}x {DTYPE}; "
        f"{format_label_differences(labels, other_labels)}"
    )


def _repeat_parts(arguments: Namespace, samples: int, **overrides: str) -> None:
    changed_arguments = Namespace(**vars(arguments) | overrides)
    changed_arguments.samples = arguments.samples or samples
    for part in (measure_generate, measure_score, measure_int8):
        part(changed_arguments)


def measure_geez(arguments: Namespace) -> None:
    _repeat_parts(arguments, 50, benchmark=GEEZ)


def measure_large(arguments: Namespace) -> None:
    _repeat_parts(arguments, 100, model=LARGE_MODEL)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument(
        "--llama",
        type=lambda path: Path(path).resolve(),
        help="a directory with llama-server, and each model as NAME.gguf",
    )
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--benchmark", default="davidson")
    parser.add_argument("--samples", type=int, help="overrides each part's sample count")
    run_benchmarks(
        measure_generate,
        measure_score,
        measure_rotate,
        measure_unshared,
        measure_int8,
        measure_geez,
        measure_large,
        parser=parser,
    )
