"""Parsing of a raw response into a label and the rule that matched, or into the cause of its invalidity."""

from harness.parsing.parser import INVALID_CAUSES, ParseResult, SingleLabelParser

__all__ = ["INVALID_CAUSES", "ParseResult", "SingleLabelParser"]
