"""The shipped Jinja templates."""
