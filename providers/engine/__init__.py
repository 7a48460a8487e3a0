"""Inference engines for transformers models: batching, the KV cache, attention and precision."""
