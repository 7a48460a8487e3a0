"""The `compare` command: paired differences between two systems, and cascades of the two."""
