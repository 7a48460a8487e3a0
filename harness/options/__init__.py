"""The options that commands share. Each field is both a command-line flag and a Python keyword."""
