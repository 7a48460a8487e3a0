"""Inspect's version of a task that `peers.write_lm_eval_task` wrote."""

import json
from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import exact
from inspect_ai.solver import generate


@task
def classify(name: str) -> Task:
    prefix_messages = json.loads(Path(f"tasks/{name}-opening.json").read_text())
    rows = map(json.loads, Path(f"tasks/{name}-test.jsonl").read_bytes().splitlines())
    samples = [
        Sample([*prefix_messages, {"role": "user", "content": row["input"]}], target=row["target"])
        for row in rows
    ]
    return Task(samples, solver=generate(), scorer=exact())
