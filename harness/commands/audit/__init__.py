"""`harness audit`: the causes of invalid responses, and their effect on the scores."""
