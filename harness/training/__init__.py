"""Training, saving and loading of supervised classifiers."""
