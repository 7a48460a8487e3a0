"""Runs predictors on data and scores their predictions. `runner.py` has the main loop."""
