"""The HTML report, tested in Chromium."""

import math
import re
import shutil
import subprocess
from itertools import combinations
from pathlib import Path

import pytest

import harness
from tests.commands.report.report_runs import GEEZ_NAME, MARKUP, ROWS, create_report_runs
from tests.helpers import (
    create_toy_benchmark,
    make_comment_rows,
    make_toy_labels,
    write_csv,
    write_prediction_file,
)

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

DESKTOP_VIEWPORT = {"width": 1280, "height": 500}
PHONE_VIEWPORT = {"width": 390, "height": 700}
MARKUP_RUN_NAME = f"{MARKUP}, 0-shot"  # the only run with invalid responses
TWO_SHOT_SELECTION = "plain, 2-shot", ["plain, 2-shot: tone", "plain, 2-shot: size"]


@pytest.fixture(scope="module")
def shared_page():
    """An offline browser page, whose `errors` collects script errors and requests for subresources."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(offline=True)
        page.errors = []
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("request", lambda request: request.is_navigation_request() or page.errors.append(request.url))
        yield page
        browser.close()


@pytest.fixture
def blank_page(shared_page):
    """The page with default settings. A script error, a request or injected markup fails the test."""
    shared_page.set_viewport_size(DESKTOP_VIEWPORT)
    shared_page.emulate_media(media="null", color_scheme="light")
    yield shared_page
    assert not shared_page.errors
    assert shared_page.evaluate("[window.ran, document.images.length]") == [None, 0]


@pytest.fixture
def page(blank_page, tmp_path_factory):
    """The page, with the report of the shared runs freshly loaded."""
    directory, _ = create_report_runs(tmp_path_factory.getbasetemp())
    open_report(blank_page, directory / "report.html")
    return blank_page


@pytest.fixture
def phone_page(page):
    page.set_viewport_size(PHONE_VIEWPORT)
    page.reload()
    return page


def open_report(page, path="report.html"):
    page.goto(Path(path).resolve().as_uri())


def get_texts(page, selector):
    return page.locator(selector).all_inner_texts()


def get_bounding_box(page, selector):
    return page.locator(selector).first.bounding_box()


def get_findings(page):
    return dict(zip(get_texts(page, ".findings dt"), get_texts(page, ".findings dd"), strict=True))


def get_class_selection(page):
    return page.input_value("[name=class-run]"), get_texts(page, "#class-cards h3")


def select_options(page, **values):
    for name, value in values.items():
        page.select_option(f"[name={name.replace('_', '-')}]", value)


def sort_leaderboard(page, column_name):
    page.click(f"#leaderboard-1 th:has(:text-is('{column_name}'))")


def is_blurred(locator):
    return locator.evaluate("element => getComputedStyle(element).color") == "rgba(0, 0, 0, 0)"


def test_first_section_summarizes_the_significance_tests(page):
    assert get_texts(page, "h2")[0] == "Findings"
    findings = get_findings(page)
    assert findings["Best"].startswith("plain, 0-shot, +title: Macro-F1 100.00")
    assert "1 of the 6 other systems is not" in findings["Ties"]
    assert GEEZ_NAME in findings["Ties"]
    assert findings["Cost"].startswith(f"{GEEZ_NAME}, 0-shot")
    assert "$0.4000 per 1,000 samples against $2" in findings["Cost"]
    assert "significantly raises the score in 3 and lowers it in none" in findings["Context"]


def test_warnings_name_the_affected_runs(page):
    findings = get_findings(page)
    assert f"{MARKUP_RUN_NAME}, tone: 10.0%" in findings["Warning: invalid responses"]
    assert "constant, tone" in findings["Warning: label collapse"]


def test_back_from_another_page_restores_the_selected_run(page):
    select_options(page, class_run="plain, 2-shot")
    cell_texts = get_texts(page, "#class-cards td")
    page.goto("about:blank")
    page.go_back()
    assert get_class_selection(page) == TWO_SHOT_SELECTION
    assert get_texts(page, "#class-cards td") == cell_texts


def test_back_within_the_page_restores_the_selected_run(page):
    select_options(page, class_run="plain, 2-shot")
    page.click("nav >> text=Samples")
    select_options(page, class_run="constant")
    page.go_back()
    page.wait_for_selector("#class-cards >> text=2-shot")
    assert get_class_selection(page) == TWO_SHOT_SELECTION


def test_url_opens_at_the_selected_run(page):
    select_options(page, class_run="plain, 2-shot")
    url = page.url
    page.goto("about:blank")
    page.goto(url)
    assert get_class_selection(page) == TWO_SHOT_SELECTION
    assert 0 < get_bounding_box(page, "#classes")["y"] < 100


def test_sort_order_survives_a_reload(page):
    sort_leaderboard(page, "tone")
    page.reload()
    scores = [float(text[:5]) for text in get_texts(page, "#leaderboard-1 tbody td:nth-child(4)")]
    assert len(scores) == 8
    assert scores == sorted(scores, reverse=True)


def test_sorted_rows_show_their_section(page):
    sort_leaderboard(page, "tone")
    assert {"plain\nZero-shot", "plain\nFew-shot"} <= set(get_texts(page, "#leaderboard-1 tbody th"))


def test_third_click_restores_the_original_order(page):
    original_names = get_texts(page, "#leaderboard-1 tbody th")
    for _ in range(3):
        sort_leaderboard(page, "tone")
    assert get_texts(page, "#leaderboard-1 tbody th") == original_names


def test_text_column_sorts_digits_numerically(page):
    sort_leaderboard(page, "Shots")
    shot_counts = get_texts(page, "#leaderboard-1 tbody td:nth-child(2)")
    assert shot_counts == ["0", "0", "0", "0", "2", "10", "few", ""]


def test_run_menu_distinguishes_repeats_with_one_file_name(page):
    run_names = get_texts(page, "[name=a] option")
    assert len(set(run_names)) == len(run_names) == 10
    assert {"plain, few-shot, first/p.json", "plain, few-shot, second/p.json"} <= set(run_names)


def test_data_menu_distinguishes_data_files_with_one_name(blank_page):
    for directory, row_count in {"a": 30, "b": 40}.items():
        write_csv(f"{directory}/mine.csv", make_comment_rows(row_count))
        harness.train("majority", data=f"{directory}/mine.csv", seeds=2)
    harness.report()
    open_report(blank_page)
    data_names = get_texts(blank_page, "[name=data] option")
    assert len(set(data_names)) == 2
    assert all(name.startswith("mine, test split, data ") for name in data_names)
    assert get_texts(blank_page, "[name=a] option") == ["majority, seed 0", "majority, seed 1"]
    first_count_text = blank_page.inner_text("#sample-count")
    select_options(blank_page, data=data_names[1])
    assert blank_page.inner_text("#sample-count") != first_count_text


def test_sample_card_shows_the_fields_responses_and_sent_prompt(page, tmp_path_factory):
    _, sent_prompts = create_report_runs(tmp_path_factory.getbasetemp())
    select_options(page, a="plain, 2-shot", b=MARKUP_RUN_NAME, show="A incorrect, B correct")
    assert page.inner_text("#sample-count").startswith("35 of 60")
    row = ROWS[5]
    *texts, prompt, _ = page.locator(".sample").first.locator(".blurred").all_text_contents()
    assert texts == [row["text"], row["title"], row["description"], "**rude**", "**kind**"]
    assert prompt in [
        "\n\n".join(f"[{message['role']}]\n{message['content']}" for message in messages)
        for messages in sent_prompts
    ]
    assert row["text"] in prompt
    assert prompt.count("[assistant]") == 2


def test_show_more_keeps_revealed_texts_unblurred(page):
    select_options(page, a="plain, 2-shot", b=MARKUP_RUN_NAME, show="A incorrect, B correct")
    text = page.locator(".sample .blurred").first
    assert is_blurred(text)
    text.click()
    page.click("#sample-more")
    assert page.locator(".sample").count() == 35
    assert page.is_hidden("#sample-more")
    assert not is_blurred(text)


def test_response_search_survives_a_reload(page):
    select_options(page, a="plain, 2-shot", b=MARKUP_RUN_NAME, task="size", show="All")
    page.fill("[name=search]", "GIVE UP")
    page.reload()
    assert page.input_value("[name=a]") == "plain, 2-shot"
    assert page.locator(".sample").count() == 6


def test_run_without_the_selected_task_shows_a_message(page):
    select_options(page, task="size", a="constant")
    assert page.inner_text("#sample-count").startswith("constant has no predictions for size")


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
def test_portrait_pdf_contains_everything_but_blurred_text(page):
    select_options(page, class_run="plain, 2-shot", a=f"{GEEZ_NAME}, 0-shot")
    page.pdf(path="report.pdf", format="A5")
    text = subprocess.run(["pdftotext", "-layout", "report.pdf", "-"], capture_output=True, text=True).stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert any(re.fullmatch("Model Shots Context tone size Score Runs .*SD Invalid", line) for line in lines)
    assert "Gold label as rude as kind invalid Precision Recall F1" in lines
    assert "plain, 2-shot: tone" in lines
    assert "(hidden)" in text
    assert "Two people talk" not in text


def test_printed_tables_fit_the_page_width(page):
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 520, "height": 700})
    assert page.eval_on_selector_all("table", "tables => tables.every(table => table.offsetWidth <= 520)")


def test_phone_layout_fits_the_width_with_legible_text(phone_page):
    assert phone_page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
    label_heights = phone_page.eval_on_selector_all(
        "figure :is(text, .name, .ticks span)",
        "labels => labels.map(label => label.getBoundingClientRect().height)",
    )
    assert min(filter(None, label_heights)) >= 11
    select_options(phone_page, show="All")
    assert get_bounding_box(phone_page, ".sample .blurred")["width"] > 300


def test_row_headers_stay_visible_when_a_table_scrolls(phone_page):
    scroll_left = phone_page.eval_on_selector(
        "#leaderboard .table-container", "container => (container.scrollLeft = 999, container.scrollLeft)"
    )
    assert scroll_left > 0
    assert get_bounding_box(phone_page, "#leaderboard-1 th[scope=row]")["x"] >= 0


def test_column_headers_stay_visible_when_the_page_scrolls(page):
    page.evaluate("getById('leaderboard-1').scrollIntoView(); scrollBy(0, 150)")
    assert get_bounding_box(page, "#leaderboard-1 thead")["y"] == get_bounding_box(page, "nav")["height"]


def test_badges_of_coincident_points_do_not_overlap_on_a_phone(page):
    page.set_viewport_size(PHONE_VIEWPORT)
    boxes = [badge.bounding_box() for badge in page.locator("#cost circle.badge").all()]
    assert len(boxes) == page.locator("#cost .legend li").count() == 7
    positions = [(box["x"], box["y"]) for box in boxes]
    assert min(math.dist(*pair) for pair in combinations(positions, 2)) >= 20


def test_dark_mode_inverts_the_colors(page):
    def get_brightness(css_property):
        color = page.evaluate(f"getComputedStyle(document.body).{css_property}")
        return sum(map(int, color[4:-1].split(","))) / 3

    assert get_brightness("color") < 60 < 200 < get_brightness("backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert get_brightness("backgroundColor") < 60 < 200 < get_brightness("color")


def test_space_key_activates_the_controls(page):
    page.locator("#leaderboard-1 button").first.press("Space")
    assert page.get_attribute("#leaderboard-1 th", "aria-sort") == "ascending"
    select_options(page, show="All")
    text = page.locator(".sample .blurred").nth(12)
    text.press("Space")
    assert not is_blurred(text)


def test_navigation_bar_never_covers_the_focused_element(page):
    select_options(page, show="All")
    text = page.locator(".sample .blurred").nth(12)
    text.focus()
    text.evaluate("element => element.scrollIntoView()")
    for _ in range(4):
        page.keyboard.press("Shift+Tab")
        assert get_bounding_box(page, ":focus")["y"] >= get_bounding_box(page, "nav")["height"]


def test_audit_section_starts_with_warnings_and_totals(page):
    assert get_texts(page, "#audit h2") == ["Invalid responses"]
    assert get_texts(page, "#audit h3")[:3] == [
        "Warnings",
        "Invalid responses, by model",
        "Invalid responses, by cause",
    ]
    totals = [row.split("\t")[:5] for row in get_texts(page, "#audit-2 tbody tr")]
    assert totals[:3] == [
        [MARKUP, "1", "120", "12", "10.0%"],
        ["constant", "1", "60", "0", "0.0%"],
        ["plain", "7", "660", "0", "0.0%"],
    ]
    assert get_texts(page, "#audit-3 tbody th") == [MARKUP_RUN_NAME] * 2


def test_long_invalid_response_is_truncated_in_the_middle(page):
    response = page.text_content("#audit .blurred")
    assert response.startswith(MARKUP)
    assert " … " in response
    assert response.endswith("I give up.")


def test_tables_have_definitions_of_their_terms(page):
    glossary = page.locator("#leaderboard .note", has_text="2/1/1 is two runs")
    assert glossary.bounding_box()["y"] < get_bounding_box(page, "#leaderboard-1")["y"]
    assert "'given' is a label read directly from a prediction file" in page.inner_text("#audit")


def test_precision_note_appears_only_for_a_run_with_invalid_responses(page):
    assert "invalid response" not in page.inner_text("#class-cards")
    select_options(page, class_run=MARKUP_RUN_NAME)
    expected_note = "each invalid response (6 here) also counts as a wrong prediction"
    assert expected_note in page.inner_text("#class-cards")


def test_report_renders_a_multilabel_task_with_votes(blank_page):
    Path("b.toml").write_text(
        'name = "kinds"\n[data]\ntest = "test.csv"\n[tasks.kinds]\nkind = "multi"\n'
        'labels = ["insult", "threat"]\ncolumns = ["insult", "threat"]\nthreshold = 2\nvoters = 3\n'
    )
    rows = [{"text": f"t {index}", "insult": index % 4, "threat": 3 * (index < 10)} for index in range(40)]
    write_csv("test.csv", rows)
    harness.run(lambda messages: "insult, threat", benchmark="b.toml")
    harness.report()
    open_report(blank_page)
    assert "exact match 10.0" in blank_page.inner_text("#class-cards")
    threat_row = get_texts(blank_page, "#class-cards tbody tr")[1]
    assert threat_row.split()[:6] == ["threat", "10", "0", "30", "0", "0"]
    assert blank_page.inner_text("#sample-count").startswith("36 of 40")
    assert get_texts(blank_page, ".sample >> nth=0 >> dd")[1:] == ["threat", "✗ insult, threat"]
    assert {"Alpha", "Unanimous (20)", "Disputed (20)"} <= set(get_texts(blank_page, "#annotators thead th"))


def test_learning_curve_has_one_table_and_a_reference_line(blank_page):
    trained = harness.train("majority", data=create_toy_benchmark(), train_size=[8, 32])
    # A cascade that starts with one of the trained models must not become a point on the curve.
    harness.run(trained.paths[0], escalate=lambda messages: "rude", share=0.2, data="toy")
    write_prediction_file("reference.json", make_toy_labels(30, range(3)))
    harness.report(["runs", "reference.json"], data="toy")
    open_report(blank_page)
    assert get_texts(blank_page, "#learning .legend li") == ["1 majority", "2 reference"]
    assert get_texts(blank_page, "#learning tbody th") == ["8", "32"]
    assert blank_page.locator("h3", has_text="Learning curve of").count() == 1


def test_cascade_samples_name_the_model_that_labelled_them(blank_page):
    [first_model] = harness.train("majority", data=create_toy_benchmark(), train_size=8).paths
    harness.run(first_model, escalate=lambda messages: "rude", share=0.2, data="toy")
    harness.report()
    open_report(blank_page)
    [cascade_name] = [name for name in get_texts(blank_page, "[name=a] option") if "→" in name]
    select_options(blank_page, a=cascade_name, show="All")
    blank_page.click("#sample-more")
    assert blank_page.inner_text("#sample-cards").count("from the second model") == 6
