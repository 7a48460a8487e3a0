"""Speed benchmarks. Run one from the project's root, as `python -m perf.api --help`."""
