"""Shared code of the API adapters: the HTTP client, error classification and parameter fallbacks."""
