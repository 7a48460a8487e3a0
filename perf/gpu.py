"""Local models on a CUDA GPU, beside plain transformers. Random weights of real shapes cost the same."""

import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import transformers

import harness
from perf.measure import run_benchmarks
from perf.peers import create_prompt_builder

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE_COUNT, TRANSFORMERS_BATCH_SIZE = 3718, 128
MAX_NEW_TOKENS = 4  # about a label's; random weights never stop by themselves
GEMMA_3_4B = transformers.Gemma3TextConfig(
    vocab_size=262_208,
    hidden_size=2560,
    intermediate_size=10_240,
    num_hidden_layers=34,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=256,
    sliding_window=1024,
)
LLAMA_3_2_3B = transformers.LlamaConfig(
    vocab_size=128_256,
    hidden_size=3072,
    intermediate_size=8192,
    num_hidden_layers=28,
    num_attention_heads=24,
    num_key_value_heads=8,
    max_position_embeddings=131_072,
    tie_word_embeddings=True,
)


def measure_gemma(arguments: Namespace) -> None:
    _compare_with_transformers(GEMMA_3_4B, arguments.data / "davidson")


def measure_llama(arguments: Namespace) -> None:
    _compare_with_transformers(LLAMA_3_2_3B, arguments.data / "davidson")


def _compare_with_transformers(config: transformers.PreTrainedConfig, data: Path) -> None:
    """Print timings that include loading the weights, but not importing the libraries."""
    with tempfile.TemporaryDirectory(dir=".") as model_directory:
        _save_random_model(config, model_directory)
        for warm_up in (_run_harness, _run_transformers):  # which loads the libraries and CUDA's kernels
            warm_up(model_directory, data, limit=8)
        transformers_seconds = _time_call(
            "plain transformers, generate", partial(_run_transformers, model_directory, data, SAMPLE_COUNT)
        )
        for decode, select in (("generate", "fixed"), ("generate", "rotate"), ("score", "fixed")):
            run_harness = partial(
                _run_harness, model_directory, data, decode=decode, select=select, limit=SAMPLE_COUNT
            )
            print(
                f"  {transformers_seconds / _time_call(f'harness, {decode}, {select}', run_harness):.1f}x "
                "plain transformers"
            )


def _save_random_model(config: transformers.PreTrainedConfig, model_directory: str) -> None:
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(model_directory)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(model_directory)


def _time_call(title: str, function: Callable[[], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    function()
    seconds, peak = time.perf_counter() - started, torch.cuda.max_memory_allocated() / 2**30
    print(f"{title}: {seconds:.1f} s, {SAMPLE_COUNT / seconds:,.0f} samples/s, {peak:.0f} GiB")
    return seconds


def _run_harness(model_directory: str, data: Path, decode: str = "generate", **options: object) -> None:
    token_limit = {"max_tokens": MAX_NEW_TOKENS} if decode == "generate" else {}
    with tempfile.TemporaryDirectory() as runs_directory:
        harness.run(
            f"transformers:{model_directory}",
            data=data,
            shots=5,
            decode=decode,
            runs_dir=runs_directory,
            **token_limit,
            **options,
        )


def _run_transformers(model_directory: str, data: Path, limit: int) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_directory, dtype=torch.bfloat16, device_map="cuda"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory, padding_side="left")
    for chats in _batch_by_length(data, limit):
        batch = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        model.generate(**batch.to("cuda"), max_new_tokens=MAX_NEW_TOKENS, do_sample=False).tolist()


def _batch_by_length(data: Path, limit: int) -> Iterator[list[object]]:
    builder = create_prompt_builder(5, data, limit, "fixed")
    chats = sorted(map(builder.build_messages, range(limit)), key=lambda chat: len(chat[-1]["content"]))
    for start in range(0, limit, TRANSFORMERS_BATCH_SIZE):
        yield chats[start : start + TRANSFORMERS_BATCH_SIZE]


if __name__ == "__main__":
    run_benchmarks(measure_gemma, measure_llama)
