"""The commands that inspect a dataset without a model: `harness init` and `harness data`."""
