"""The commands that create runs: `run`, `train`, `ablate` and `ensemble`."""
