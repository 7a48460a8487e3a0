"""The `bilstm-transformer` recipe: a BiLSTM with Transformer blocks before its pooling layer."""

from harness.training.classifier import Classifier, FitRequest
from harness.training.estimators import bilstm

load = bilstm.load


def fit(request: FitRequest) -> Classifier:
    # The Transformer blocks are unstable at the BiLSTM's default learning rate.
    return bilstm.fit(request, block_count=2, default_learning_rate=5e-4)
