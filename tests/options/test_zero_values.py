"""A value of 0 is either applied or rejected. It never selects the default."""

import pytest

import harness
from harness.core.errors import InputError
from tests.helpers import create_toy_benchmark


def test_zero_learning_rate_is_rejected(cli):
    message = cli.error(f"train --model bilstm --data {create_toy_benchmark()} --learning-rate 0")
    assert "--learning-rate is 0" in message


@pytest.mark.parametrize("keyword", ["learning_rate", "copies", "train_size", "epochs", "limit"])
def test_zero_training_keyword_is_rejected(keyword):
    with pytest.raises(InputError, match=f"--{keyword.replace('_', '-')} is 0"):
        harness.train("bilstm", data=create_toy_benchmark(), **{keyword: 0})
