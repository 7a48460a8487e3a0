"""Local models on the CPU beside lm-eval, on transformers and on vLLM, with the same messages."""

import shutil
from argparse import Namespace
from itertools import product
from pathlib import Path

from perf.local import DTYPE, SMALL_MODEL
from perf.measure import Timing, run_benchmarks, time_with_empty_cache
from perf.peers import (
    MAX_TOKENS,
    parse_seconds_after_load,
    time_lm_eval,
    time_lm_eval_on_transformers,
    write_lm_eval_task,
)

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
COMMON_FLAGS = f"--dtype {DTYPE} --max-tokens {MAX_TOKENS}"
ENGINE_ARGUMENTS = {"max_model_len": 2048, "enforce_eager": True}
VLLM_ON_CPU = {
    "VLLM_CPU_KVCACHE_SPACE": "3",
    "VLLM_CPU_OMP_THREADS_BIND": "0-1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def _time_peer_on_transformers(arguments: Namespace, task: str, model: str = SMALL_MODEL) -> Timing:
    return time_lm_eval_on_transformers(arguments.peers, model, DTYPE, task)


def _time_peer_on_vllm(arguments: Namespace, tasks: str) -> Timing:
    settings = ",".join(
        f"{key}={value}"
        for key, value in {"pretrained": SMALL_MODEL, "dtype": DTYPE, **ENGINE_ARGUMENTS}.items()
    )
    return time_lm_eval(arguments.vllm, "vllm", settings, tasks, "--batch_size", "auto", env=VLLM_ON_CPU)


def _time_harness_on_vllm(arguments: Namespace, flags: str) -> Timing:
    engine = " ".join(f"--engine-arg {key}={value}" for key, value in ENGINE_ARGUMENTS.items())
    return time_with_empty_cache(
        f"run --model vllm:{SMALL_MODEL} {COMMON_FLAGS} {engine} {flags}",
        VLLM_ON_CPU,
        arguments.vllm / "python",
    )


def measure_headline(arguments: Namespace) -> None:
    """Time 1,000 Davidson tweets with five shots."""
    flags = write_lm_eval_task("davidson", 5, data=arguments.data / "davidson", limit=1000)
    transformers_timing, vllm_timing = (
        _time_peer_on_transformers(arguments, "davidson"),
        _time_peer_on_vllm(arguments, "davidson"),
    )
    vllm_rate = 1000 / parse_seconds_after_load(vllm_timing)
    print(
        f"lm-eval on transformers: {transformers_timing}\nlm-eval on vLLM: {vllm_timing}; "
        f"once loaded, {vllm_rate:.1f} samples/s"
    )
    for decode in ("generate", "score"):
        harness_timing = time_with_empty_cache(
            f"run --model transformers:{SMALL_MODEL} {COMMON_FLAGS} {flags} --decode {decode}"
        )
        print(
            f"harness, {decode}: {harness_timing}; "
            f"{transformers_timing.seconds / harness_timing.seconds:.1f}x and "
            f"{vllm_timing.seconds / harness_timing.seconds:.1f}x"
        )
    harness_timing = _time_harness_on_vllm(arguments, flags)
    print(
        f"harness on vLLM: {harness_timing.seconds:.1f} s, "
        f"{vllm_timing.seconds / harness_timing.seconds:.2f}x lm-eval on vLLM"
    )


def measure_grid(arguments: Namespace) -> None:
    """Time six configurations of 150 fox-news comments on vLLM. lm-eval runs them separately and together."""
    data, task_names = arguments.data / "fox-news", []
    for shots, context in product((0, 2, 5), ("none", "title")):
        task_names.append(f"fox_{shots}_{context}")
        write_lm_eval_task(task_names[-1], shots, data=data, limit=150, context=context)
    flags = f"--data {data} --limit 150 --shots 0,2,5 --select fixed --context none,title"
    harness_seconds = _time_harness_on_vllm(arguments, flags).seconds
    combined_seconds = _time_peer_on_vllm(arguments, ",".join(task_names)).seconds
    separate_seconds = sum(_time_peer_on_vllm(arguments, task_name).seconds for task_name in task_names)
    print(
        f"harness {harness_seconds:.0f} s; lm-eval in six commands {separate_seconds:.0f} s "
        f"({separate_seconds / harness_seconds:.1f}x), in one "
        f"{combined_seconds:.0f} s ({combined_seconds / harness_seconds:.2f}x)"
    )


def measure_untuned(arguments: Namespace) -> None:
    data = arguments.data
    cases = {
        "zero_shot": (SMALL_MODEL, 0, {"data": data / "davidson", "limit": 200}),
        "random_examples": (SMALL_MODEL, 5, {"data": data / "davidson", "limit": 200, "select": "random"}),
        "descriptions": (
            SMALL_MODEL,
            5,
            {"data": data / "fox-news", "limit": 64, "context": "title+description"},
        ),
        "geez": (SMALL_MODEL, 5, {"data": data / "tigrinya-sentiment", "limit": 32}),
        "larger_model": (LARGER_MODEL, 5, {"data": data / "davidson", "limit": 100}),
    }
    for name, (model, shots, options) in cases.items():
        flags = write_lm_eval_task(name, shots, **options)
        harness_timing, peer_timing = (
            time_with_empty_cache(f"run --model transformers:{model} {COMMON_FLAGS} {flags}"),
            _time_peer_on_transformers(arguments, name, model),
        )
        print(
            f"{name}, {options['limit']} samples: harness {harness_timing}; lm-eval {peer_timing}; "
            f"{peer_timing.seconds / harness_timing.seconds:.1f}x"
        )


def measure_memory(arguments: Namespace) -> None:
    """Print the peak memory for 10,000 samples: Davidson with its training and test files swapped."""
    Path("swapped").mkdir()
    for name, source in {
        "train.csv": "test.csv",
        "test.csv": "train.csv",
        "benchmark.toml": "benchmark.toml",
    }.items():
        shutil.copyfile(arguments.data / "davidson" / source, f"swapped/{name}")
    flags = "--data swapped --shots 5 --select fixed --limit 10000"
    print(
        "10,000 samples: "
        f"{time_with_empty_cache(f'run --model transformers:{SMALL_MODEL} {COMMON_FLAGS} {flags}')}"
    )


if __name__ == "__main__":
    run_benchmarks(measure_headline, measure_grid, measure_untuned, measure_memory)
