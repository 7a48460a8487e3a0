"""Parsing of a model's response into a description, including the detection of refusals."""

import re

from harness.commands.caption.media import CaptionFailure
from harness.core.benchmark import ParserKeywords
from harness.core.errors import quote_values
from harness.core.protocols import SERVER_FINISH_REASONS, Answer
from harness.parsing.reasoning import find_span_outside_reasoning
from harness.parsing.vocabulary import build_lexicon

# Only the first clause is searched for a refusal, since a description may quote a sign that says
# "We will not be silent".
_CLAUSE_END_PATTERN = re.compile(r"[.!?።\"“«:]| ['‘]| (?:says?|saying|reads|reading)\b")
_REFUSAL_PATTERN = re.compile(
    r"^\W*(?:sorry|apologies|my apologies|unfortunately)\b"
    r"|\bi(?:'m| am)?(?: \w+)? (?:can ?not|can't|won't|will not|unable|not able|not going to|refuse|decline"
    r"|sorry|apologi[sz]e|comfortable|(?:do not|don't) (?:feel|see|have))"
    r"|\bno (?:image|frame|video|picture)s? (?:\w+ ){0,2}(?:provided|attached|shared)"
)
# A response that matches both is a description, such as "I can't identify people, but the video shows…".
_IDENTIFICATION_PATTERN = re.compile(r"identif|recogni[sz]|\bwho\b")
_DESCRIPTION_PATTERN = re.compile(r"\b(?:shows?|depicts?|features?|(?:i can|we) see|there (?:is|are))\b")


def parse_description(response: Answer | None) -> str | CaptionFailure:
    """Return the response's text on one line and without reasoning, or why it is not a description."""
    if response is None:
        return CaptionFailure("failed", "no response has been received")
    if response.finish in ("refusal", *SERVER_FINISH_REASONS):
        detail = quote_values([response.text]) if response.text else "no reason was given"
        return CaptionFailure(response.finish, detail)
    span = find_span_outside_reasoning(response.text)
    if span is None or response.finish == "truncated":
        return CaptionFailure("truncated", "the response reached the output limit; increase --max-tokens")
    text = " ".join(response.text[slice(*span)].split())
    if not text:
        return CaptionFailure("empty", "the response has no text")
    return CaptionFailure("refusal", quote_values([text])) if _is_refusal(text) else text


def _is_refusal(text: str) -> bool:
    text = text.casefold().replace("’", "'")
    first_clause = _CLAUSE_END_PATTERN.split(text, maxsplit=1)[0]
    if not (
        _REFUSAL_PATTERN.search(first_clause)
        or build_lexicon(ParserKeywords()).refusals.has_match(first_clause)
    ):
        return False
    return not (_IDENTIFICATION_PATTERN.search(first_clause) and _DESCRIPTION_PATTERN.search(text))
