"""Stored runs and external prediction files, and their conversion to `Predictions`."""
