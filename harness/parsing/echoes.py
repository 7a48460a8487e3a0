"""Detection and removal of echoed input, in which a label word is not the model's prediction.

Every text in this module is normalised. `source_text` is the text of the sample being classified.
"""

import re

from harness.core.text_normalization import compute_deduplication_key
from harness.parsing.labels import LabelMatcher
from harness.parsing.normalization import OffsetMappedText

_SAMPLE_LINE = re.compile(r"^text:[^\w\n]*+\w.*", re.MULTILINE)
_MIN_ECHO_CHARACTERS = 8  # A shorter text can occur in a response by chance.


def is_echo(response: str, source_text: str) -> bool:
    """Return whether the whole `response` is an excerpt of `source_text`."""
    if len(response) < _MIN_ECHO_CHARACTERS:
        return False
    return compute_deduplication_key(response.strip("\"'.")) in compute_deduplication_key(source_text)


def contains_input_copy(response: str, source_text: str, matcher: LabelMatcher) -> bool:
    """Return whether `response` contains the whole `source_text`."""
    return response == source_text or (_is_distinctive(source_text, matcher) and source_text in response)


def remove_echoed_input(
    response: OffsetMappedText, source_text: str, matcher: LabelMatcher
) -> OffsetMappedText:
    """Return `response` without copies of `source_text`, and without samples that the model invented."""
    if _is_distinctive(source_text, matcher):
        response = response.replace_spans(_find_occurrences(source_text, response.text), " ")
    return _truncate_at_invented_sample(response, source_text)


def _is_distinctive(source_text: str, matcher: LabelMatcher) -> bool:
    """Return whether an occurrence of `source_text` in a response can only be a copy."""
    return len(source_text) >= _MIN_ECHO_CHARACTERS and not matcher.match_whole_text(source_text)


def _find_occurrences(substring: str, text: str) -> list[tuple[int, int]]:
    """Return the non-overlapping spans of `substring` in `text`."""
    spans = []
    end = 0
    while (start := text.find(substring, end)) >= 0:
        end = start + len(substring)
        spans.append((start, end))
    return spans


def _truncate_at_invented_sample(response: OffsetMappedText, source_text: str) -> OffsetMappedText:
    """Return `response` up to the first `text:` line that is not about `source_text`.

    Small models continue a few-shot prompt with invented examples, whose labels are irrelevant.
    """
    for line in _SAMPLE_LINE.finditer(response.text):
        if not (source_text and source_text in line[0]):
            return response.slice_text(0, line.start())
    return response
