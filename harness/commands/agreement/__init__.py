"""`harness agreement`: inter-annotator agreement and the alternative annotator test."""
