"""The peers' tasks, made from our own prompts so that every tool sends the same messages."""

import json
import re
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.core.config import DataSpec, PromptSpec
from harness.core.files import write_json_lines
from harness.data.dataset import open_dataset
from harness.prompting.prompt_builder import PromptBuilder, PromptBuilderFactory, PromptCacheBudget
from perf.measure import Timing, time_process

MAX_TOKENS = 32
_TIMED_LM_EVAL = Path(__file__).with_name("timed_lm_eval.py")


def create_prompt_builder(
    shots: int, data: Path, limit: int | None = None, select: str = "fixed", context: str | None = None
) -> PromptBuilder:
    """Return the prompt builder for the test split of a benchmark with one task."""
    dataset = open_dataset(DataSpec(data=data))
    [task] = dataset.benchmark.tasks
    split, context_fields = (
        dataset.load_split("test").subsample(limit),
        dataset.benchmark.resolve_context_fields(context),
    )
    return PromptBuilderFactory(dataset, "test", limit, PromptCacheBudget()).create_builder(
        PromptSpec(shots=shots, select=select), split, task, context_fields, 0
    )


def write_lm_eval_task(name: str, shots: int, **options: Any) -> str:
    """Write an lm-eval task and its data, and return the flags that make harness do the same.

    Where each sample has its own examples, lm-eval draws at random from all that harness would show.
    """
    options = {"select": "fixed"} | options
    builder, is_random = create_prompt_builder(shots, **options), options["select"] in ("random", "nearest")
    prompts = [builder.build_messages(row) for row in range(len(builder.split))]
    labels = [builder.labels[index] for index in builder.split.gold[builder.task].labels]
    example_prompts = prompts if is_random else prompts[:1]
    examples = [
        {"input": question["content"], "target": answer["content"]}
        for messages in example_prompts
        for question, answer in zip(messages[1:-1:2], messages[2::2], strict=True)
    ]
    samples = [
        {"input": messages[-1]["content"], "target": label}
        for messages, label in zip(prompts, labels, strict=True)
    ]
    files = {"test": f"tasks/{name}-test.jsonl", "train": f"tasks/{name}-train.jsonl"}
    write_json_lines(Path(files["test"]), samples)
    write_json_lines(Path(files["train"]), examples or samples[:1])
    config = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files},
        "test_split": "test",
        "fewshot_split": "train",
        "num_fewshot": shots,
        "fewshot_config": {"sampler": "default" if is_random else "first_n"},
        "description": prompts[0][0]["content"],
        "doc_to_text": "input",
        "doc_to_target": "target",
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["<|im_end|>"], "max_gen_toks": MAX_TOKENS, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    }
    Path(f"tasks/{name}.yaml").write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
    Path(f"tasks/{name}-opening.json").write_text(json.dumps(prompts[0][:-1]), encoding="utf-8")
    return " ".join(f"--{key} {value}" for key, value in {"shots": shots, **options}.items())


def time_lm_eval(
    environment: Path,
    model: str,
    arguments: str,
    tasks: str,
    *extra_arguments: object,
    env: dict[str, str] | None = None,
) -> Timing:
    flags = [
        "--apply_chat_template",
        "--include_path",
        "tasks",
        "--log_samples",
        "--output_path",
        "lm-eval-out",
    ]
    command = [
        environment / "python",
        _TIMED_LM_EVAL,
        "--model",
        model,
        "--model_args",
        arguments,
        "--tasks",
        tasks,
    ]
    return time_process(
        *command, *flags, *extra_arguments, env={"HF_UPDATE_DOWNLOAD_COUNTS": "0", **(env or {})}
    )


def time_lm_eval_on_transformers(environment: Path, model: str, dtype: str, task: str) -> Timing:
    flags = ("--device", "cpu", "--batch_size", 16)
    return time_lm_eval(environment, "hf", f"pretrained={model},dtype={dtype}", task, *flags)


@contextmanager
def start_llama_server(directory: Path, model: str, threads: int, slots: int, context: int) -> Iterator[str]:
    """Yield the base URL of a loaded server. `directory` has `llama-server`, and the model as NAME.gguf."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -t {threads} -np {slots} -c {slots * context} --cache-ram 0"
    command = [directory / "llama-server", "-m", directory / f"{Path(model).name}.gguf", *flags.split()]
    log = Path("llama-server.log")
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while not _is_healthy(port):
                if server.poll() is not None:
                    raise SystemExit(f"llama-server failed:\n{log.read_text()[-3000:]}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def _is_healthy(port: int) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
        return True
    return False


def parse_seconds_after_load(timing: Timing) -> float:
    return sum(map(float, re.findall(r"answering took ([\d.]+)", timing.output)))


def time_inspect(environment: Path, task: str, env: dict[str, str], *extra_arguments: object) -> Timing:
    Path("task.py").write_text(Path(__file__).with_name("inspect_task.py").read_text())
    command = [
        "eval",
        "task.py",
        "-T",
        f"name={task}",
        "--model",
        "openai/gpt-4o",
        "-M",
        "responses_api=false",
    ]
    return time_process(environment / "inspect", *command, "--display", "none", *extra_arguments, env=env)
