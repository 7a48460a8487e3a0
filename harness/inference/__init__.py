"""Sends requests to models: response cache, scheduler, rate limiter, retries, batch APIs and budget."""
