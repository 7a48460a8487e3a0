"""The single-label parsing rules for prose, which decide whether a label mention is the model's prediction.

The rules for a standalone label use punctuation, so they work in every language. The rules for a label inside
a sentence use the lexicon, and match only next to known words.
"""

import re

from harness.parsing.keys import KeyKind, classify_key, find_key_before_separator, find_label_key
from harness.parsing.labels import (
    LABEL_MASK_CHARACTER,
    TRUNCATION_MARKER,
    UNCHECKED_BOX,
    LabelMatch,
    LabelMatcher,
    LabelMention,
    get_first_clause,
)
from harness.parsing.normalization import DECORATION_CHARACTERS, DECORATION_PATTERN

# Patterns for the text after a label.
_WORD_PATTERN = rf"[^\s,.:;!?{LABEL_MASK_CHARACTER}]{{1,20}}+"
_LABEL_TERMINATOR = re.compile(rf"{DECORATION_PATTERN}(?:[.!,:;(<\n–—✅✔✓]|- |$)")
# This matches punctuation, at most two words, and another label: ", or maybe Not Abusive"
_NEXT_LIST_ITEM = re.compile(
    rf"{DECORATION_PATTERN}[,;(–—-]{DECORATION_PATTERN}(?P<between>(?:{_WORD_PATTERN} ){{0,2}})"
    rf"{DECORATION_PATTERN}{LABEL_MASK_CHARACTER}+(?P<after>.*)"
)
# This matches punctuation and the text after it: ": no", " (unlikely)"
_CONTINUATION = re.compile(rf"{DECORATION_PATTERN}(?P<mark>[:,;(.!\n–—-])[.\s]*(?P<remark>.*)", re.DOTALL)
# This matches a word that is not a number and is longer than "no" in most languages.
_LONG_WORD = re.compile(r"[^\W\d]{5}")
# This matches a probability below 0.5: "2%", "0.3"
_LOW_SCORE = re.compile(r"[0-4]?\d(?:\.\d+)? ?%|0\.[0-4]")

# Patterns for a standalone label.
_BULLET = r"(?:[-+*•] |\d{1,2}[.)] |\[x\] )"
_BULLETED_LINE = re.compile(rf"[ \t]*{_BULLET}")
_LINE_START = re.compile(rf"[ \t]*{_BULLET}?{DECORATION_PATTERN}")
_CLOSING_TAG = re.compile(r"</[^\s<>]{1,30}>|\[/[^\s\[\]]{1,30}\]")
# This matches the text after the label in "Abusive or" at the end of a line, and in "Abusive means …".
_ENTRY_CONTINUATION = re.compile(rf"{DECORATION_PATTERN} (?:{_WORD_PATTERN} *\n|means )")
_BOX_START = re.compile(r"(?:\\(?:boxed|fbox) ?\{ ?(?:\\[a-z]{1,10} ?\{ ?){0,2}|<\|begin_of_box\|> ?)[\"*]*$")
# The box must contain no further text, and no question mark may follow it.
_BOX_END = re.compile(r"[\"*. ]*(?:\}(?![} ]*\\text)|<\|end_of_box\|>)(?![}$ ]*\?)")

# Patterns for a label inside an English sentence.
_QUOTES = r"""["“”'*`]*"""
_LINKING_VERB = (
    r"(?<!there )\b(?:is|are|as|be|seems|appears|considered|under|expresses)|(?<!there)'s|'d say|\bwould say"
    r"|\b(?:choose|chose|pick|select|go with)"
    r"|\b(?:call|consider|label|rate|find) (?:it|this|(?:this|the) (?:comment|text|tweet|post))"
)
_MODIFIERS = r"(?: (?:an?|the|clearly|definitely|indeed|mostly|mainly|very|highly|likely|overall)){0,2}"
# These two match before the label: "It is clearly", "It falls under the category"
_ENGLISH_VERB = re.compile(rf"(?:{_LINKING_VERB}){_MODIFIERS}:?\s+{_QUOTES}$")
_ENGLISH_CATEGORY = re.compile(r"""\b(?:under|in|into|to|is|assign) the (?:category|label|class) ["“'*]+$""")
# This matches after a label that starts the response: "Hate speech", "Abusive fits best"
_ENGLISH_NOUN = re.compile(
    rf"{_QUOTES} (?:speech|language|content|comment|text|tweet|post|sentiment|tone|topic"
    r"|fits best|is the (?:best|correct|right|most \w+) (?:label|answer|category|fit))(?:[.!\n]|$)"
)
# This matches a qualification after the label: "hate-free", "abusive only if"
_ENGLISH_QUALIFIER = re.compile(
    rf"{_QUOTES}(?:[- ]free\b|-\w|n't| (?:or|is (?:no|false|wrong)|than|only|if|unless|when)\b| ?/)"
)
_ENGLISH_NEGATION = re.compile(rf"(?:(?:\bis|'s) not|\bisn't) (?:an? )?{_QUOTES}$")
# This matches a denial or reported speech: "It is too mild to be abusive", "The user says it is abusive"
_ENGLISH_NON_ASSERTION = re.compile(
    r"\b(?:too|little|lacks?|fails?|disagree|deny|says|said|claims?|argues?|asks?|asked|at first)\b"
)
_ENGLISH_IMPRESSION = re.compile(r"\b(?:seems|appears)\b")
_ENGLISH_CONCESSION = re.compile(r"\b(?:although|though|while)\b")
_SENTENCE_END = re.compile(r"[.!\n]")
_MAX_VERB_PHRASE_CHARACTERS = 60


def is_boxed_label(mention: LabelMention, matcher: LabelMatcher) -> bool:
    r"""Return whether the label is alone in a box: `\boxed{Abusive}`, `\boxed{\text{Abusive}}`."""
    if not (_BOX_END.match(mention.text_after) and _BOX_START.search(mention.text_before)):
        return False
    clause = f"{mention.clause_before} {get_first_clause(mention.text_after)}"
    return not mention.is_conditional and not matcher.lexicon.has_negation_or_hedge(clause)


def is_marked_label(mention: LabelMention, matcher: LabelMatcher) -> bool:
    """Return whether a known marker introduces the label.

    Examples are `Label: Abusive`, `መልስ፦ ጥላቻ`, `<answer>Abusive</answer>` and `The answer is Abusive.`
    """
    key = find_label_key(mention)
    if key is None or classify_key(key, matcher) is not KeyKind.MARKER:
        return False
    return not mention.is_conditional and _is_standalone_label(mention, matcher)


def is_keyed_label(mention: LabelMention, matcher: LabelMatcher, is_truncated: bool) -> bool:
    """Return whether an unknown marker on the first or last line introduces the label: `Uamuzi: chuki`."""
    key = find_key_before_separator(mention)
    if key is None:
        return False
    text_before_key = mention.text_before.rpartition(key or ":")[0]
    if text_before_key.rstrip().endswith(","):  # The key is only the last clause of a sentence.
        return False
    is_on_first_line = "\n" not in mention.text_before.rstrip(DECORATION_CHARACTERS + "\n")
    starts_response = is_on_first_line and mention.text_before.lstrip().startswith(key)
    trailing_text = re.sub(r"</\w+>", "", mention.text_after).strip(DECORATION_CHARACTERS + ".!\n")
    ends_response = not is_truncated and not trailing_text
    if not (starts_response or ends_response):
        return False
    is_whole_response = starts_response and ends_response
    # "Slurs: none" can be one observation among several, so a common word must be the whole response.
    if matcher.is_common_word(mention.name) and not is_whole_response:
        return False
    if LABEL_MASK_CHARACTER in key:  # In `Abusive: Not Abusive`, the key restates the question.
        return is_whole_response and mention.label in matcher.negation_by_label.values()
    if starts_response and matcher.lexicon.retractions.has_match(mention.text_after) and not ends_response:
        return False
    return classify_key(key, matcher) is not KeyKind.OTHER and _is_standalone_label(mention, matcher)


def is_leading_label(mention: LabelMention, matcher: LabelMatcher, is_truncated: bool) -> bool:
    """Return whether a standalone label starts a line: `Abusive, since it insults`, `- Abusive`."""
    if not _is_at_line_start(mention):
        return False
    previous_lines, _, line = mention.text_before.rpartition("\n")
    if is_truncated and previous_lines:
        # A truncated list could have continued with the other labels.
        is_heading = mention.text_after.lstrip(DECORATION_CHARACTERS).startswith(":")
        if is_heading or _BULLETED_LINE.match(line):
            return False
    if (heading := find_key_before_separator(mention)) and _is_excluding_heading(heading, matcher):
        return False
    return _is_standalone_label(mention, matcher)


def is_list_entry_heading(mention: LabelMention, matcher: LabelMatcher) -> bool:
    """Return whether the label starts an entry in a list of the choices.

    This matches each line of `Abusive: insults ⏎ Not Abusive: all the rest`, but not the line `hate: no`.
    """
    if not _is_at_line_start(mention):
        return False
    if not (_LABEL_TERMINATOR.match(mention.text_after) or _ENTRY_CONTINUATION.match(mention.text_after)):
        return False
    return not _is_followed_by_no(mention, matcher)


def is_affirmed_label(mention: LabelMention, matcher: LabelMatcher) -> bool:
    """Return whether the label follows a consistent yes or no: `Yes, abusive.`, `No, not abusive.`"""
    prefix = mention.text_before.strip(DECORATION_CHARACTERS)
    if not prefix.endswith((",", ".", "!", "-", "–", "—")):
        return False
    word = prefix[:-1].strip(DECORATION_CHARACTERS)
    boolean = None if word.isdigit() else matcher.lexicon.parse_boolean(word)
    if boolean is None or (not boolean and mention.label in matcher.negation_by_label):
        return False
    return _is_standalone_label(mention, matcher)


def is_trailing_alternative(mention: LabelMention, matcher: LabelMatcher) -> bool:
    """Return whether the label ends the response, just after another label.

    This matches the second label of `Abusive. Or Not Abusive.` and of `No, wait, yes.`
    """
    trailing_text = mention.text_after.strip(DECORATION_CHARACTERS + ".!")
    if trailing_text or LABEL_MASK_CHARACTER not in mention.text_before:
        return False
    text_between = mention.text_before.rpartition(LABEL_MASK_CHARACTER)[2]
    return len(re.findall(r"\w+", text_between)) <= 3 and not matcher.lexicon.has_negation(text_between)


def match_negated_label(mention: LabelMention, matcher: LabelMatcher) -> LabelMatch | None:
    """Return the negating label if the text is only a label and a negation: `ጥላቻ አይደለም`, `nicht abusive`.

    Return None if no label of the task means exactly that negation.
    """
    if mention.label not in matcher.negation_by_label:
        return None
    text_before = mention.text_before.strip(DECORATION_CHARACTERS + "-")
    text_after = mention.text_after.strip(DECORATION_CHARACTERS + ".!")
    if (
        (text_before and text_after)
        or "(" in mention.text_after
        or text_before + text_after not in matcher.lexicon.negations
    ):
        return None
    return LabelMatch(matcher.negation_by_label[mention.label], "negated", None)


def match_asserted_label(mention: LabelMention, matcher: LabelMatcher) -> LabelMatch | None:
    """Return the label that the sentence around `mention` asserts, or None if it asserts none."""
    if (
        "?" in _get_rest_of_sentence(mention)
        or mention.is_conditional
        or TRUNCATION_MARKER in mention.clause_before
    ):
        return None
    if negation := _match_english_negation(mention, matcher):  # "This isn't abusive."
        if matcher.lexicon.has_negation_or_hedge(mention.clause_before[: negation.start()]):
            return None
        return LabelMatch(matcher.negation_by_label[mention.label], "sentence", None)
    if not (
        _is_asserted_in_english(mention, matcher)
        or _is_asserted_by_copula(mention, matcher)
        or _is_final_sentence(mention)
    ):
        return None
    if matcher.lexicon.has_negation_or_hedge(mention.clause_before):
        return None
    if _has_trailing_negation(mention, matcher) or _is_retracted(mention, matcher):
        return None
    return mention.to_match("sentence")


def find_possible_label(mention: LabelMention, matcher: LabelMatcher) -> int | None:
    """Return the label that `mention` is consistent with, or None if the text negates the mention."""
    if _match_english_negation(mention, matcher):
        return matcher.negation_by_label[mention.label]
    if matcher.lexicon.has_negation(mention.clause_before) or _has_trailing_negation(mention, matcher):
        return None
    return mention.label


def _is_standalone_label(mention: LabelMention, matcher: LabelMatcher) -> bool:
    """Return whether punctuation or "because" follows the label, without a list or retraction after it."""
    text_after = mention.text_after
    is_option_letter = len(mention.name) == 1 and text_after.startswith(") ")  # "B) not abusive"
    if not (
        is_option_letter
        or _LABEL_TERMINATOR.match(text_after)
        or matcher.lexicon.because.match_prefix(text_after.lstrip(DECORATION_CHARACTERS))
    ):
        return False
    return not _is_list_item(mention, matcher) and not _is_retracted(mention, matcher)


def _is_list_item(mention: LabelMention, matcher: LabelMatcher) -> bool:
    """Return whether another label follows as an alternative.

    This matches `hate, offensive` and `Hass, oder neutral`, but not `offensive, not hate`.
    """
    next_item = _NEXT_LIST_ITEM.match(mention.text_after)
    if next_item is None or matcher.lexicon.has_negation(next_item["between"]):
        return False
    if next_item["between"].strip() in ("or", "and", "ou"):
        return True
    if not next_item["between"] and "(" not in next_item[0]:
        return not matcher.is_common_word(mention.name) or bool(_LABEL_TERMINATOR.match(next_item["after"]))
    return bool(_LABEL_TERMINATOR.match(next_item["after"]))


def _is_followed_by_no(mention: LabelMention, matcher: LabelMatcher) -> bool:
    """Return whether punctuation and a word for no follow the label: `hate: no`."""
    continuation = _CONTINUATION.match(mention.text_after)
    if continuation is None:
        return False
    return get_first_clause(continuation["remark"]).strip(DECORATION_CHARACTERS) in matcher.lexicon.no


def _is_retracted(mention: LabelMention, matcher: LabelMatcher) -> bool:
    """Return whether the following text denies the label: `Hass (nein)`, `ጥላቻ፣ አይደለም`, `hate: 2%`."""
    continuation = _CONTINUATION.match(mention.text_after)
    if continuation is None:
        return False
    lexicon, punctuation = matcher.lexicon, continuation["mark"]
    remark = get_first_clause(continuation["remark"]).strip(DECORATION_CHARACTERS)
    # A "no" after "Not Abusive" or "neither" agrees with the label.
    is_negative = mention.label in matcher.negation_by_label.values() or mention.name in lexicon.negations
    if lexicon.parse_boolean(remark) is not None and not matcher.label_by_boolean:
        return remark in lexicon.no and (punctuation == ":" or not is_negative)
    if remark in lexicon.negations or remark in lexicon.hedges or _LOW_SCORE.match(continuation["remark"]):
        return True
    if punctuation in ".!\n" or matcher.is_common_word(mention.name):
        return False
    if is_negative:
        return punctuation == ":" and not _LONG_WORD.search(remark)
    if punctuation == ":" and _is_possible_denial(remark, matcher):
        return True
    return (
        len(remark.split()) <= 3
        and LABEL_MASK_CHARACTER not in remark
        and lexicon.has_negation_or_hedge(remark)
    )


def _is_possible_denial(value: str, matcher: LabelMatcher) -> bool:
    """Return whether `value` in `label: value` can mean that the label does not apply."""
    # A value this short can be a score, or a "no" in a language that the lexicon lacks.
    if len(value.split()) <= 2 and len(value) <= 16:
        return True
    # With more than two labels, explanations often contain a negation: "Other: it does not fit the rest".
    return bool(matcher.lexicon.no.match_prefix(value)) or (
        matcher.label_count == 2 and matcher.lexicon.has_negation(value)
    )


def _is_at_line_start(mention: LabelMention) -> bool:
    """Return whether the label follows a line start or closing tag, apart from a bullet and decoration."""
    if mention.name.isdigit() and mention.text_after.startswith((". ", ") ")):  # "1. Read the text"
        return False
    line = _CLOSING_TAG.split(mention.text_before.rpartition("\n")[2])[-1]
    return _LINE_START.fullmatch(line) is not None and not UNCHECKED_BOX.search(line)


def _is_excluding_heading(heading: str, matcher: LabelMatcher) -> bool:
    """Return whether `heading` excludes the label below it, like "It is not:" or "Rejected:"."""
    heading = heading.strip(DECORATION_CHARACTERS)
    return bool(matcher.lexicon.negations.match_suffix(heading)) or heading in matcher.lexicon.asides


def _is_asserted_in_english(mention: LabelMention, matcher: LabelMatcher) -> bool:
    """Return whether an English pattern asserts the label: `I would classify this as abusive.`"""
    text_before, text_after = mention.text_before, mention.text_after
    if not text_before.strip(DECORATION_CHARACTERS):
        return _ENGLISH_NOUN.match(text_after) is not None
    search_start = max(0, len(text_before) - _MAX_VERB_PHRASE_CHARACTERS)
    if not (
        _ENGLISH_VERB.search(text_before, search_start) or _ENGLISH_CATEGORY.search(text_before, search_start)
    ):
        return False
    if _ENGLISH_NON_ASSERTION.search(mention.clause_before) or _is_revised_impression(mention, matcher):
        return False
    key = find_label_key(mention) or ""
    if matcher.lexicon.markers.match_suffix(key) and classify_key(key, matcher) is KeyKind.OTHER:
        return False  # "The wrong label is X"
    # "It is a joke" does not state the label "A", but "It is neither hate nor offensive" states "neither".
    if matcher.is_common_word(mention.name) and not _is_at_clause_end(text_after, matcher):
        return mention.name == "neither" and f"nor {LABEL_MASK_CHARACTER}" in get_first_clause(text_after)
    return not _ENGLISH_QUALIFIER.match(text_after)


def _is_revised_impression(mention: LabelMention, matcher: LabelMatcher) -> bool:
    """Return whether the label is a revised impression: `It seems abusive, but it is a joke.`"""
    if not _ENGLISH_IMPRESSION.search(mention.clause_before):
        return False
    has_concession = _ENGLISH_CONCESSION.search(mention.clause_before) is not None
    return has_concession or matcher.lexicon.retractions.has_match(mention.text_after)


def _is_asserted_by_copula(mention: LabelMention, matcher: LabelMatcher) -> bool:
    """Return whether a copula in the lexicon asserts the label: `Das ist Hass.`, `ጥላቻ ነው።`

    The rules for these languages are coarser than for English, so the whole sentence must have no negation
    or hedge.
    """
    lexicon = matcher.lexicon
    if mention.text_before.endswith("-"):  # The label has a prefix, which can be a negation.
        return False
    text_after = mention.text_after.lstrip(DECORATION_CHARACTERS)
    copula_after = lexicon.after_label.match_prefix(text_after)
    text_before = mention.text_before.rstrip(DECORATION_CHARACTERS + ",")
    if not (copula_after or lexicon.before_label.match_suffix(text_before)):
        return False
    if not _is_at_clause_end(text_after.removeprefix(copula_after), matcher):
        return False
    sentence = f"{_SENTENCE_END.split(mention.text_before)[-1]} {_get_rest_of_sentence(mention)}"
    return not lexicon.has_negation_or_hedge(sentence)


def _is_final_sentence(mention: LabelMention) -> bool:
    """Return whether the label alone is the last sentence: `The writer mocks the host. Abusive.`"""
    if mention.text_after.strip(DECORATION_CHARACTERS + ".!") or mention.name.isdigit():
        return False
    text_before = mention.text_before.rstrip(DECORATION_CHARACTERS)
    return text_before.endswith((".", "!")) and not text_before.endswith(("e.g.", "vs.", ".."))


def _match_english_negation(mention: LabelMention, matcher: LabelMatcher) -> re.Match[str] | None:
    """Return the match of "is not" directly before the label, if another label means that negation."""
    if mention.label not in matcher.negation_by_label or _ENGLISH_QUALIFIER.match(mention.text_after):
        return None
    return _ENGLISH_NEGATION.search(mention.clause_before)


def _has_trailing_negation(mention: LabelMention, matcher: LabelMatcher) -> bool:
    """Return whether a negation ends the clause: `ጥላቻ አይደለም`, `nefret değil`, not `offensive not hate`."""
    clause = get_first_clause(mention.text_after).strip(DECORATION_CHARACTERS)
    return bool(matcher.lexicon.negations.match_suffix(clause))


def _is_at_clause_end(text_after: str, matcher: LabelMatcher) -> bool:
    """Return whether `text_after` starts with the end of a clause, or with a word for "because"."""
    clause = get_first_clause(text_after).strip(DECORATION_CHARACTERS)
    return not clause or bool(matcher.lexicon.because.match_prefix(clause))


def _get_rest_of_sentence(mention: LabelMention) -> str:
    return _SENTENCE_END.split(mention.text_after, maxsplit=1)[0]
