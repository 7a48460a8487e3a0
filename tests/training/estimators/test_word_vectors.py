import struct
from pathlib import Path

import pytest

from harness.training.estimators.word_vectors import read_word_vectors

FILE_CONTENTS = {
    "v.vec": "3 2\nFool 0.5 -1 \nሰላም 2 3\nunused 0 0\n".encode(),
    "v.bin": b"2 2\nfool " + struct.pack("<2f", 0.5, -1) + "\nሰላም ".encode() + struct.pack("<2f", 2, 3),
}


@pytest.mark.parametrize("filename", FILE_CONTENTS)
def test_vectors_of_vocabulary_are_read(filename):
    Path(filename).write_bytes(FILE_CONTENTS[filename])
    vectors = read_word_vectors(Path(filename), {"fool", "ሰላም"})
    assert {word: list(vector) for word, vector in vectors.items()} == {"fool": [0.5, -1], "ሰላም": [2, 3]}
