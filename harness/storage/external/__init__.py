"""Readers for prediction files that other tools wrote."""
