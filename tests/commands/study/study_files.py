"""Builds the study file paper/paper.toml from dicts."""

import json
from pathlib import Path

from tests.helpers import create_toy_benchmark

TOP_LEVEL = 'data = "toy"\n[names]\n"gpt-4o" = "GPT-4o"\ntfidf = "TF-IDF"\n'
RUN_STEP = {"command": "run", "name": "llm", "model": "gpt-4o", "shots": 2, "max-tokens": 5}
TRAIN_STEP = {"command": "train", "name": "baseline", "model": "tfidf"}
LEADERBOARD_STEP = {"command": "leaderboard", "output": "tables/main.tex"}
CASCADE_STEP = {"command": "run", "model": "baseline", "escalate": "gpt-4o-mini", "share": 0.2}


def format_steps(steps):
    """Return `steps` as TOML [[steps]] tables."""
    lines = []
    for step in steps:
        lines += ["[[steps]]", *(f"{key} = {json.dumps(value)}" for key, value in step.items())]
    return "\n".join(lines)


def write_paper_study(*steps, top_level=TOP_LEVEL):
    """Write the study and its toy benchmark, and return the `study` command for it."""
    create_toy_benchmark(20, directory="paper/toy")
    Path("paper/paper.toml").write_text(top_level + format_steps(steps))
    return "study paper/paper.toml"
