"""Label sets and single-label parsers for the parsing tests."""

from harness.core.benchmark import TaskDefinition
from harness.core.protocols import Answer
from harness.parsing import SingleLabelParser

ABUSE = ["Abusive", "Not Abusive"]
OFFENSE = ["hate", "offensive", "neither"]
TOPIC = ["Political", "Racial", "Other"]
AMHARIC = ["ጥላቻ", "መደበኛ"]
YES_NO = ["yes", "no"]


def build_parser(labels, **task_fields):
    return SingleLabelParser("task", TaskDefinition(column="c", labels=labels, **task_fields))


def parse_text(labels, text, finish="stop", source_text="", **task_fields):
    """Return the label's name and the rule, or None and the invalid cause."""
    label, reason = build_parser(labels, **task_fields).parse_response(Answer(text, finish), source_text)
    return (labels[label] if label >= 0 else None), reason
