"""One adapter module per provider, imported by name. The subpackages hold the code that they share."""
