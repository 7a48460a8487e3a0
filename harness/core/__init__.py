"""The bottom layer: protocols, configuration, system identity, file I/O and errors."""
