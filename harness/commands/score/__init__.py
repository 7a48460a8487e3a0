"""`harness score`: the metrics of stored runs and external prediction files."""
