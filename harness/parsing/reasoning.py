"""Separation of a response's content from its reasoning, in which a label is only tentative."""

import re

_REASONING_NAME = (
    r"(?:\w{1,12}:)?(?:think(?:ing)?|thoughts?|reason(?:ing)?|analysis|reflection|scratch_?pad"
    r"|inner_monologue|(?:thought|thinking)_process|chain_of_thought)"
)
_OPENING_PATTERNS = [
    rf"<\|?{_REASONING_NAME}(?: [^<>\n]{{0,80}})?\|?>",  # <think>
    r"\[(?:think|thinking|thought)\]",
    rf"\A```{_REASONING_NAME}\n(?![\s\S]*```)",
    rf"◁{_REASONING_NAME}▷",
    rf"<\|(?:begin|start)_(?:of_)?{_REASONING_NAME}\|>",  # <|begin_of_thought|>
    r"<\|channel\|?>\s?(?:analysis|commentary|thought)",  # gpt-oss and Gemma
    r"(?-i:\A(?:assistant)?analysis(?=[\w\"'“]|\n| [A-Z]))",  # gpt-oss without special tokens: analysisThe…
    r"\Ahere (?:is my thought process|are my reasoning steps):",
    r"\Athinking\.\.\.\n(?=[\s\S]*done thinking)",
]
_CLOSING_PATTERNS = [
    rf"<\|?/{_REASONING_NAME}\|?>",
    rf"\[/{_REASONING_NAME}\]",
    rf"\A```{_REASONING_NAME}\n[\s\S]*?```",
    rf"◁/{_REASONING_NAME}▷",
    rf"<\|end_(?:of_)?{_REASONING_NAME}\|>",
    r"<\|channel\|>\s?final[^\n]{0,40}?<\|message\|>|<channel\|>",
    r"(?-i:assistantfinal|assistant\sfinal(?!ly| answer)|\Afinal(?=[A-Z{*]|\w{3,}\Z))",
    r"here is my response:|\[begin final response\]",
    r"\.\.\.done thinking\.",
]
_REASONING_MARKER = re.compile(
    f"(?P<opening>{'|'.join(_OPENING_PATTERNS)})|{'|'.join(_CLOSING_PATTERNS)}", re.IGNORECASE
)
# Tag names are compared by their first five letters, so that </think> closes <thinking>.
_TAG = re.compile(r"<(/?)(\w{5})\w*[ >]")
_WHITESPACE_OR_CLOSING_TAGS = re.compile(r"(?:\s|</\w+>)*+")
_CONTENT_START = re.compile(r"\s*<\|(?:begin_of_solution|start_response)\|>", re.IGNORECASE)
# A server that does not stop at these tokens can let the model generate further conversation turns.
_END_OF_TURN = re.compile(
    r"<\|(?:end|return|im_end|eot_id|endoftext|end_of_solution|end_response)\|>"
    r"|<end_of_turn>|</s>|\[end final response\]",
    re.IGNORECASE,
)


def find_span_outside_reasoning(response: str) -> tuple[int, int] | None:
    """Return the start and end offsets of the content, or None if `response` ends inside its reasoning."""
    text_offset = len(response) - len(response.lstrip())
    text = response.strip()
    markers = list(_REASONING_MARKER.finditer(text))
    if markers and (markers[-1]["opening"] or _is_outer_tag_unclosed(markers)):
        return None

    # Reasoning can follow the content: Abusive <reason>…</reason>
    end = len(text)
    while len(markers) > 1 and markers[-2]["opening"] and not markers[-1]["opening"]:
        if not _WHITESPACE_OR_CLOSING_TAGS.fullmatch(text, markers[-1].end(), end):
            break
        end = markers[-2].start()
        del markers[-2:]
    # An opening marker is not required, because some chat templates put it in the prompt.
    start = markers[-1].end() if markers else 0
    if markers and markers[-1]["opening"]:
        start = end

    if content_start := _CONTENT_START.match(text, start, end):
        start = content_start.end()
    if turn_end := _END_OF_TURN.search(text, start, end):
        end = turn_end.start()
    return text_offset + start, text_offset + end


def _is_outer_tag_unclosed(markers: list[re.Match[str]]) -> bool:
    """Return whether the first tag is never closed, as in `<think> … <reflection> … </reflection> …`."""
    tags = [tag.groups() for marker in markers if (tag := _TAG.match(marker[0].lower()))]
    if not tags:
        return False
    slash, name = tags[0]
    return not slash and ("/", name) not in tags
