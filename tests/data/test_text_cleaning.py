"""The text cleaning that a benchmark's `clean` key applies when its splits are read."""

from harness.core.text_normalization import TEXT_CLEANERS

clean_social_text = TEXT_CLEANERS["social"]


def test_social_cleaning_normalizes_mentions_entities_and_links():
    assert clean_social_text("RT @a_b:  me@x.org &amp;\nhttp://t.co/x ok") == "RT @user: me@x.org & URL ok"


def test_social_cleaning_keeps_an_oversized_numeric_entity():
    assert clean_social_text("@ab &#" + "9" * 5000) == "@user &#" + "9" * 5000
