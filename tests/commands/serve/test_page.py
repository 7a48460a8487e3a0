"""The page of `harness serve`, tested in Chromium."""

import shutil
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

import harness
from tests.commands.serve.client import SERVE_OPTIONS
from tests.helpers import create_multilabel_benchmark, create_toy_benchmark
from tests.loopback import LoopbackServer
from tests.loopback.responses import MockResponse, make_error_response, make_top_logprobs

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

COMMENT = "you idiot, burn ሰላም short"
TITLE = "On being rude"
MARKUP = "<img src=x onerror='window.ran=1'> **bold** ${1+1} {{value}} $x^2$ ጽቡቕ\nهذا مسيء!"
TRAINED_CARD, MULTILABEL_CARD, OPENAI_CARD, FAILING_CARD, MARKUP_CARD = range(5)
TIMEOUT_MILLISECONDS = 60_000


def respond_by_provider(call):
    if call.provider == "anthropic":
        return make_error_response(401, "<b>no such key</b>")
    first_label, second_label = call.labels
    return MockResponse(first_label, logprobs=[make_top_logprobs({first_label: 0.75, second_label: 0.25})])


def return_markup(messages):
    return f"{MARKUP}\ud83d"


def open_labelled_page(browser, url):
    """Return a page with the predictions for `COMMENT`, which records its `errors` and request `hosts`."""
    from playwright.sync_api import expect

    page = browser.new_page()
    page.errors, page.hosts = [], set()
    page.on("pageerror", lambda error: page.errors.append(error))
    page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
    page.on("request", lambda request: page.hosts.add(urlsplit(request.url).netloc))
    page.goto(url)
    expect(page.locator("#notice")).to_contain_text("for research", timeout=TIMEOUT_MILLISECONDS)
    page.get_by_label("Comment").fill(COMMENT)
    page.get_by_label("Title").fill(TITLE)
    page.get_by_role("button", name="Label").click()
    expect(page.locator(".prediction")).to_have_count(7, timeout=TIMEOUT_MILLISECONDS)
    expect(page.locator(".card[aria-busy=true]")).to_have_count(0, timeout=TIMEOUT_MILLISECONDS)
    return page


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """Five served models, with a labelled `page` that tests only read, and a `scratch_page` to type in."""
    from playwright.sync_api import sync_playwright

    with ExitStack() as stack:
        server = stack.enter_context(LoopbackServer())
        server.respond = respond_by_provider
        monkeypatch = stack.enter_context(pytest.MonkeyPatch.context())
        directory = tmp_path_factory.mktemp("serve")
        monkeypatch.chdir(directory)
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        for name in ("SHARE", "ANALYTICS_ENABLED", "SSR_MODE", "MCP_SERVER", "VIBE_MODE", "RUN_HISTORY"):
            monkeypatch.setenv(f"GRADIO_{name}", "True")
        monkeypatch.setenv("GRADIO_ROOT_PATH", "/elsewhere")

        create_toy_benchmark(two_tasks=True)
        [trained_path] = harness.train("tfidf", data="toy").paths
        [multilabel_path] = harness.train("tfidf", benchmark=create_multilabel_benchmark()).paths
        [expected_record] = harness.predict(trained_path, text=COMMENT).records
        models = [trained_path, multilabel_path, "gpt-4o", "claude-haiku-5-5", return_markup]
        # Each test has its own working directory, so `runs_dir` is absolute.
        results = harness.serve(models, context="title", runs_dir=directory / "runs", **SERVE_OPTIONS)
        url = stack.enter_context(results).url

        playwright = stack.enter_context(sync_playwright())
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        stack.callback(browser.close)
        yield SimpleNamespace(
            url=url,
            server=server,
            expected_record=expected_record,
            page=open_labelled_page(browser, url),
            scratch_page=open_labelled_page(browser, url),
        )


@pytest.fixture
def page(session):
    return session.page


def get_card_texts(page, card_index, selector):
    return page.locator(".card").nth(card_index).locator(selector).all_inner_texts()


def test_trained_model_card_matches_predict(page, session):
    expected = session.expected_record
    labels = get_card_texts(page, TRAINED_CARD, ".prediction")
    assert labels == [expected["tone_prediction"], expected["size_prediction"]]
    assert f"{expected['tone_prob_rude']:.1%}" in get_card_texts(page, TRAINED_CARD, "li span")


def test_card_explains_an_unsupported_flag(page):
    assert "trained with --context none" in get_card_texts(page, TRAINED_CARD, ".note")[0]


def test_multilabel_card_shows_a_probability_for_every_label(page):
    assert get_card_texts(page, MULTILABEL_CARD, ".prediction") == ["insult, threat"]
    assert len(get_card_texts(page, MULTILABEL_CARD, "li")) == 3


def test_prompted_model_card_shows_responses_and_probabilities(page):
    assert get_card_texts(page, OPENAI_CARD, "h3") == ["tone", "size"]
    assert get_card_texts(page, OPENAI_CARD, "pre") == ["rude", "short"]
    assert get_card_texts(page, OPENAI_CARD, "li span") == ["75.0%", "25.0%"] * 2


def test_prompts_contain_the_typed_context(session):
    assert session.server.calls
    assert all(TITLE in call.texts[-1] for call in session.server.calls)


def test_error_appears_only_on_the_failing_card(page):
    assert "<b>no such key</b>" in get_card_texts(page, FAILING_CARD, ".error-message")[0]
    assert page.locator(".error-message").count() == 1


def test_invalid_response_shows_its_cause(page):
    assert get_card_texts(page, MARKUP_CARD, ".prediction") == ["Invalid response: no_label"] * 2


def test_markup_in_a_response_is_shown_as_text(page):
    assert get_card_texts(page, MARKUP_CARD, "pre") == [f"{MARKUP}\\ud83d"] * 2
    assert page.evaluate("window.ran") is None
    assert page.locator(".card img, .card b").count() == 0


@pytest.mark.parametrize("selector", ["textarea", ".card pre"])
def test_text_direction_follows_the_content(page, selector):
    element = page.locator(selector).first
    assert element.evaluate("element => getComputedStyle(element).unicodeBidi") == "plaintext"


def test_page_loads_only_from_its_own_host(page, session):
    assert not page.errors
    assert page.hosts - {""} == {urlsplit(session.url).netloc}


def test_gradio_environment_variables_are_ignored(page):
    config = page.evaluate("window.gradio_config")
    assert not any(config[name] for name in ("analytics_enabled", "vibe_mode", "mcp_server"))


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [("😀" * 10_001, "longer than 10,000"), (" \n", "Type a comment")],
    ids=["too_long", "blank"],
)
def test_invalid_input_sends_no_request(session, text, expected_error):
    from playwright.sync_api import expect

    page, call_count = session.scratch_page, len(session.server.calls)
    page.get_by_label("Comment").fill(text)
    page.get_by_label("Comment").press("Shift+Enter")
    expect(page.locator("#input-error")).to_contain_text(expected_error, timeout=TIMEOUT_MILLISECONDS)
    assert len(session.server.calls) == call_count
    assert page.locator(".prediction").count() == 0
    assert not page.errors
