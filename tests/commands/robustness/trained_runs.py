import json
from pathlib import Path

from harness.training.model_store import resolve_model_directory


def read_training_row_counts(run):
    """Return the row counts that the model of `run`, a JSON record, stores for the task `tone`."""
    model_path = resolve_model_directory(Path(run["path"])) / "model.json"
    return json.loads(model_path.read_text())["training"]["tone"]["rows"]
