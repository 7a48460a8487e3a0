"""The `runs` command."""
