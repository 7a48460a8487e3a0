"""Baselines: encoder training beside transformers' Trainer, which needs `pip install accelerate`."""

import time
from argparse import Namespace
from pathlib import Path

import torch
import transformers

from harness.core.config import DataSpec, TrainingConfig
from harness.data.dataset import open_dataset
from harness.training.classifier import FitRequest
from harness.training.estimators.encoder import fit
from perf.measure import run_benchmarks, time_with_empty_cache

MODEL = "distilbert/distilbert-base-uncased"
HAS_GPU = torch.cuda.is_available()
SAMPLE_COUNT, BATCH_SIZE = 16_000 if HAS_GPU else 1920, 32


def measure_trainer(arguments: Namespace) -> None:
    """Time one epoch with loading, tokenizing and saving. harness also runs a small validation pass."""
    dataset, config = (
        open_dataset(DataSpec(data=arguments.data / "davidson")),
        TrainingConfig(epochs=1, batch_size=BATCH_SIZE),
    )
    train, validation = (
        dataset.load_split("train").subsample(SAMPLE_COUNT),
        dataset.load_split("validation").subsample(BATCH_SIZE),
    )
    warmup_request = FitRequest(MODEL, ["offence"], validation, validation, (), config, 0, Path("warmup"))
    fit(warmup_request)  # so that neither pays for loading the libraries
    started = time.perf_counter()
    fit(FitRequest(MODEL, ["offence"], train, validation, (), config, 0, Path("harness")))
    harness_rate, started = SAMPLE_COUNT / (time.perf_counter() - started), time.perf_counter()

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = [
        {**tokenizer(text), "label": label}
        for text, label in zip(train.texts, train.gold["offence"].to_stored(), strict=True)
    ]
    transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=3),
        transformers.TrainingArguments(
            "trainer",
            num_train_epochs=1,
            per_device_train_batch_size=BATCH_SIZE,
            disable_tqdm=True,
            bf16=HAS_GPU,
        ),
        transformers.DataCollatorWithPadding(tokenizer),
        rows,
    ).train()
    trainer_rate = SAMPLE_COUNT / (time.perf_counter() - started)
    print(
        f"harness {harness_rate:.1f} samples/s; Trainer {trainer_rate:.1f}; "
        f"{harness_rate / trainer_rate:.1f}x"
    )


def measure_tfidf(arguments: Namespace) -> None:
    timing = time_with_empty_cache(f"train --model tfidf --data {arguments.data}/davidson")
    print(f"tfidf on Davidson, tuning included: {timing.seconds:.1f} s")


if __name__ == "__main__":
    run_benchmarks(measure_trainer, measure_tfidf)
