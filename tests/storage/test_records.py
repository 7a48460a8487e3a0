"""The fast paths that write and read a run's JSON Lines files agree with the standard library."""

import json
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from harness.core.files import read_json_lines, write_json_lines
from harness.core.serialization import to_json
from harness.storage.records import PREFIXES_FILENAME, RECORDS_FILENAME, read_prompts

TEXTS = st.text(st.sampled_from('aሰ😀"\\\n\0\u2028,:{}\ud83d'), max_size=4)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(TEXTS, children, max_size=3),
    max_leaves=6,
)
PROPERTY_SETTINGS = settings(
    max_examples=60, derandomize=True, suppress_health_check=[*HealthCheck], deadline=None
)


@PROPERTY_SETTINGS
@given(JSON_VALUES)
@example((1e-7, 1e300, 2**80, np.float64(0.1)))
def test_json_line_round_trip_matches_standard_library(value):
    write_json_lines(Path("lines"), [value])
    expected = json.loads(to_json(value))
    assert list(read_json_lines(Path("lines"))) == [expected]
    assert json.loads(Path("lines").read_bytes()) == expected


@PROPERTY_SETTINGS
@given(st.lists(TEXTS, min_size=2, max_size=5, unique=True), st.booleans())
def test_read_prompts_finds_any_id_in_any_json_formatting(ids, is_reformatted):
    lines = [
        {"id": sample_id, "task": task, "prefix": 0, "prompt": task + sample_id}
        for task in "xy"
        for sample_id in ids
    ]
    write_json_lines(Path(PREFIXES_FILENAME), [[]])
    write_json_lines(Path(RECORDS_FILENAME), lines)
    if is_reformatted:
        Path(RECORDS_FILENAME).write_text("\r\n\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    expected = {("x", sample_id): [{"role": "user", "content": f"x{sample_id}"}] for sample_id in ids[1:]}
    assert read_prompts(Path(), expected) == expected
