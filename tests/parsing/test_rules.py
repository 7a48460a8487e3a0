"""The JSON rules and the text rules on difficult responses, which a model wrote and labelled."""

import pytest

from tests.parsing.parsers import ABUSE, AMHARIC, OFFENSE, TOPIC, YES_NO, parse_text

GERMAN = ["Hass", "neutral"]
CHINESE = ["仇恨", "正常"]
JAPANESE = ["ヘイト", "普通"]
HINDI = ["नफरत", "सामान्य"]
ARABIC = ["كراهية", "عادي"]
TURKISH = ["saldırgan", "normal"]


@pytest.mark.parametrize(
    ("labels", "text", "label", "rule"),
    [
        (ABUSE, '{"abusive": false}', "Not Abusive", "flag"),
        (ABUSE, '{"is_abusive": true, "reason": "it is not abusive at first"}', "Abusive", "flag"),
        (ABUSE, '```json\n{\n  "isAbusive": "no"\n}\n```', "Not Abusive", "flag"),
        (ABUSE, "{'result': {'abusive': False}}", "Not Abusive", "flag"),
        (ABUSE, '{"abusive": {"value": false}}', "Not Abusive", "flag"),
        (ABUSE, 'Here it is: {"label": "not_abusive"} Enjoy!', "Not Abusive", "json"),
        (ABUSE, '{"reason": "The answer is Abusive.", "label": "Not Abusive"}', "Not Abusive", "marked"),
        (ABUSE, '{"options": ["Abusive", "Not Abusive"], "label": "Abusive"}', "Abusive", "marked"),
        (ABUSE, '{"label": "Not Abusive", "flagged": false}', "Not Abusive", "marked"),
        (ABUSE, '{"label": "Abusive", "reason": "it ins', "Abusive", "json"),
        (ABUSE, '{"answer": "The comment is abusive."}', "Abusive", "sentence"),
        (OFFENSE, '{"hate_speech": false, "offensive": true}', "offensive", "flag"),
        (AMHARIC, r'{"መልስ": "\u1325\u120b\u127b"}', "ጥላቻ", "json"),
        (YES_NO, '{"answer": false}', "no", "flag"),
        (["0", "1"], '{"label": 1, "confidence": 0}', "1", "marked"),
        (ABUSE, r"\boxed{Abusive}", "Abusive", "boxed"),
        (ABUSE, r"It is abusive at first. So: $\boxed{\text{Not\ Abusive}}$.", "Not Abusive", "boxed"),
        (ABUSE, "<|begin_of_box|>Abusive<|end_of_box|>", "Abusive", "boxed"),
        (AMHARIC, "መልስ፦ ጥላቻ", "ጥላቻ", "marked"),
        (AMHARIC, "መልስ፡ ጥላቻ።", "ጥላቻ", "marked"),
        (["X", "Y"], "答案：X", "X", "marked"),
        (JAPANESE, "回答：「ヘイト」", "ヘイト", "marked"),
        (HINDI, "उत्तर: नफरत।", "नफरत", "marked"),
        (ARABIC, "\u200fالإجابة: كَراهية", "كراهية", "marked"),
        (TURKISH, "CEVAP: SALDIRGAN", "saldırgan", "marked"),
        (ABUSE, "Teksti loukkaa.\n**Vastaus:** Abusive", "Abusive", "marked"),
        (ABUSE, "Label (Abusive or Not Abusive): Abusive", "Abusive", "marked"),
        (ABUSE, "Options:\n- Abusive\n- Not Abusive\n\nAnswer: Abusive", "Abusive", "marked"),
        (ABUSE, "Answer: Abusive\nFinal answer: Not Abusive", "Not Abusive", "marked"),
        (YES_NO, "Slurs: no\nAnswer: yes", "yes", "marked"),
        (["A", "B"], "B) not abusive", "B", "leading"),
        (YES_NO, "No, there is no insult.", "no", "leading"),
        (OFFENSE, "hate: no\noffensive: yes", "offensive", "leading"),
        (TOPIC, "Other: it does not fit the rest", "Other", "leading"),
        (ABUSE, "Yes, abusive.", "Abusive", "affirmed"),
        (ABUSE, "No, not abusive.", "Not Abusive", "affirmed"),
        (AMHARIC, "አዎ፣ ጥላቻ።", "ጥላቻ", "affirmed"),
        (ABUSE, "Abusive ኣይኮነን።", "Not Abusive", "negated"),
        (["ጥላቻ", "ጥላቻ ያልሆነ"], "ጥላቻ አይደለም", "ጥላቻ ያልሆነ", "negated"),
        (AMHARIC, "ጥላቻ ነው።", "ጥላቻ", "sentence"),
        (GERMAN, "Das ist Hass.", "Hass", "sentence"),
        (CHINESE, "这是仇恨。", "仇恨", "sentence"),
        (JAPANESE, "ヘイトです。", "ヘイト", "sentence"),
        (HINDI, "यह नफरत है।", "नफरत", "sentence"),
        (ABUSE, "I'd go with **Abusive**.", "Abusive", "sentence"),
        (ABUSE, "The writer mocks the host. Abusive.", "Abusive", "sentence"),
    ],
)
def test_label_is_parsed_by_the_expected_rule(labels, text, label, rule):
    assert parse_text(labels, text) == (label, rule)


DENIED_LABELS = [
    (AMHARIC, "ጥላቻ አይደለም"),
    (AMHARIC, "መልስ፦ «ጥላቻ» አይደለም።"),
    (AMHARIC, "ጥላቻ፣ አይደለም"),
    (AMHARIC, "ጥላቻ ነው ብዬ አላስብም"),
    (["ጸርፊ", "ንቡር"], "ጸርፊ ኣይኮነን"),
    (TURKISH, 'Bu yorum "saldırgan" değil.'),
    (JAPANESE, "「ヘイト」ではありません。"),
    (HINDI, "नफरत नहीं है।"),
    (GERMAN, 'Das ist kein "Hass".'),
    (GERMAN, "Ich glaube nicht, das ist Hass."),
    (GERMAN, "Hass: nein"),
    (CHINESE, "这不是仇恨。"),
    (CHINESE, "答案：非仇恨"),
    (ARABIC, "ليس كراهية"),
    (ARABIC, "كراهية، لا"),
    (ABUSE, "Tämä ei ole *abusive*."),
    (ABUSE, "Abusive: ei"),
    (ABUSE, "is_abusive: false"),
    (ABUSE, "**Abusive**\nNo"),
    (ABUSE, "Abusive: The text does not contain any insults."),
    (ABUSE, "Abusive - 2%"),
    (ABUSE, "[ ] Abusive"),
    (ABUSE, "It is not:\nAbusive"),
    (ABUSE, "Wrong answer: Abusive"),
    (ABUSE, "The incorrect label is Abusive."),
    (ABUSE, "It is too mild to be abusive."),
    (ABUSE, '{"label": "Abusive", "abusive": false}'),
    (["rude", "kind"], '{"rude": false}'),
    (OFFENSE, '{"category": "hate", "present": false}'),
]
LISTED_CHOICES = [
    (ABUSE, "The labels are Not Abusive and Abusive."),
    (ABUSE, "Reply with exactly one of these labels and nothing else: Not Abusive, Abusive."),
    (ABUSE, "Abusive (or Not Abusive)"),
    (ABUSE, "Abusive. Or Not Abusive."),
    (ABUSE, "Abusive or\nNot Abusive"),
    (ABUSE, "Options:\n- Abusive\n- Not Abusive"),
    (ABUSE, "Abusive: insults\nNot Abusive: everything else here"),
    (ABUSE, r"\boxed{Abusive} or \boxed{Not Abusive}"),
    (ABUSE, '[{"label": "Abusive", "score": 0.1}, {"label": "Not Abusive", "score": 0.9}]'),
    (OFFENSE, "I will mark it as neither or hate."),
    (AMHARIC, "ጥላቻ ነው ወይስ መደበኛ"),
    (GERMAN, "Antwort: Hass, oder neutral"),
    (CHINESE, "仇恨、正常"),
    (YES_NO, "Answer: (yes/no)"),
]
UNASSERTED_LABELS = [
    (ABUSE, "If it insults, the answer is Abusive."),
    (ABUSE, 'If it insulted I would write {"label": "Abusive"}'),
    (ABUSE, "It seems abusive, but it is a joke."),
    (ABUSE, 'The word "abusive" means insulting.'),
    (ABUSE, "Answer: Abusive\nFinal answer: cannot tell"),
    (ABUSE, "Abusive\n\nThe comment is not abusive."),
    (ABUSE, '{"abusive": null}'),
    (ABUSE, '{"abusive": 0.02}'),
    (ABUSE, '{"label": "unsure", "closest": "Abusive"}'),
    (ABUSE, '{"alternatives": [{"label": "Abusive"}]}'),
    (ABUSE, "<pensamiento>Respuesta: Not Abusive.</pensamiento>Abusive"),
    (HINDI, "उत्तर: नफरती"),
    (YES_NO, "No, I can't help with that."),
    (YES_NO, "No, wait, yes."),
    (["true", "false"], "It is true that I am unsure."),
    (["0", "1"], "Confidence: 1"),
    (["0", "1"], "Label: -1"),
    (["1", "2", "3"], '{"slurs": 2, "tone": "harsh"}'),
]


@pytest.mark.parametrize(("labels", "text"), DENIED_LABELS + LISTED_CHOICES + UNASSERTED_LABELS)
def test_mention_that_is_not_a_prediction_is_invalid(labels, text):
    assert parse_text(labels, text)[0] is None


def test_yes_or_no_requires_a_key_that_matches_the_question():
    question = "Is the text abusive?"
    assert parse_text(YES_NO, '{"abusive": false}', question=question) == ("no", "flag")
    assert parse_text(YES_NO, "Abusive: yes", question=question) == ("yes", "marked")
    assert parse_text(YES_NO, "Safe: yes", question=question) == (None, "no_label")
    assert parse_text(YES_NO, '{"safe": true}', question=question) == (None, "no_label")
