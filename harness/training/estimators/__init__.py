"""The implementations of the training recipes. Each recipe's module has `fit` and `load`."""
