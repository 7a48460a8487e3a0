"""`harness study`: validates and executes the steps of a study file."""
