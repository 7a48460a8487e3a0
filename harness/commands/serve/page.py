"""The Gradio page of `harness serve`.

Every setting that a GRADIO_* environment variable could change is passed explicitly.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from importlib.resources import files
from typing import Any

import gradio
from fastapi import FastAPI
from markupsafe import Markup

from harness.commands.serve.cards import CardHeader, render_empty_card
from harness.commands.serve.predictor_pool import PredictionWorker

_MAX_INPUT_CHARACTERS = 10_000  # per text box
_USAGE_NOTICE = "These labels are for research. Do not moderate content with them without human review."
# Only system fonts are listed, so that the page downloads none.
_FONT_FAMILIES = (
    "Noto Sans",
    "Segoe UI",
    "Helvetica Neue",
    "Noto Sans Ethiopic",
    "Abyssinica SIL",
    "Nyala",
    "Kefa",
    "sans-serif",
)
# The browser truncates a huge input before sending it. JavaScript counts UTF-16 code units, two for an
# emoji, so this length still exceeds `_MAX_INPUT_CHARACTERS`, and the server rejects the truncated input.
_MAX_INPUT_CODE_UNITS = 2 * _MAX_INPUT_CHARACTERS + 2
_TRUNCATE_INPUTS_JS = (
    f"(...texts) => texts.map(text => text?.slice(0, {_MAX_INPUT_CODE_UNITS}).toWellFormed())"
)


def build_gradio_app(
    card_headers: Sequence[CardHeader], context_fields: Sequence[str], worker: PredictionWorker
) -> FastAPI:
    """Return the ASGI app, with a text box for the comment and each context field, and a card per model."""
    theme = gradio.themes.Base(font=[gradio.themes.Font(family) for family in _FONT_FAMILIES])
    app: FastAPI = gradio.mount_gradio_app(
        FastAPI(openapi_url=None),
        _build_blocks(card_headers, context_fields, worker),
        "",
        theme=theme,
        css=files("harness.commands.serve").joinpath("page.css").read_text(encoding="utf-8"),
        footer_links=[],
        root_path="",
        run_history=False,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
    )
    return app


def _build_blocks(
    card_headers: Sequence[CardHeader], context_fields: Sequence[str], worker: PredictionWorker
) -> gradio.Blocks:
    blocks = gradio.Blocks(title="harness serve", analytics_enabled=False)
    with blocks:
        gradio.HTML(f'<h1>Try a comment</h1><p id="notice">{_USAGE_NOTICE}</p>')
        comment_box = gradio.Textbox(
            label="Comment", lines=3, autofocus=True, placeholder="Press Shift+Enter to label the comment."
        )
        context_boxes = [gradio.Textbox(label=field.capitalize(), max_lines=5) for field in context_fields]
        text_boxes = [comment_box, *context_boxes]
        submit_button = gradio.Button("Label", variant="primary")
        input_error = gradio.HTML(elem_id="input-error")
        with gradio.Row(elem_id="cards"):
            cards = [
                gradio.HTML(render_empty_card(header), apply_default_css=False) for header in card_headers
            ]
        spending = gradio.HTML(elem_id="spending")

        async def label_comment(*inputs: str | None) -> AsyncIterator[dict[Any, str]]:
            """Yield component updates: first the cleared cards, and then each card as its model finishes."""
            texts = [text or "" for text in inputs]
            error_html = _render_input_error(texts, ["comment", *context_fields])
            empty_cards = [render_empty_card(header, is_pending=not error_html) for header in card_headers]
            yield {input_error: error_html, **dict(zip(cards, empty_cards, strict=True))}
            if error_html:
                return

            comment_text, *context_texts = texts
            futures = worker.submit(comment_text, dict(zip(context_fields, context_texts, strict=True)))
            pending_cards = dict(zip(map(asyncio.wrap_future, futures), cards, strict=True))
            while pending_cards:
                finished_futures, _ = await asyncio.wait(pending_cards, return_when=asyncio.FIRST_COMPLETED)
                card_updates = {pending_cards.pop(future): future.result() for future in finished_futures}
                yield {spending: worker.format_spending(), **card_updates}

        gradio.on(
            [submit_button.click, *(text_box.submit for text_box in text_boxes)],
            label_comment,
            text_boxes,
            [input_error, *cards, spending],
            js=_TRUNCATE_INPUTS_JS,
            show_progress="hidden",
            concurrency_limit=None,  # `worker` has its own queue
            trigger_mode="always_last",
        )
    blocks.dev_mode = blocks.vibe_mode = False
    return blocks


def _render_input_error(texts: Sequence[str], field_names: Sequence[str]) -> str:
    """Return an HTML alert if a text is too long or `texts[0]`, the comment, is blank, or else ""."""
    alert = Markup('<p role="alert">{}</p>')
    for field_name, text in zip(field_names, texts, strict=True):
        if len(text) > _MAX_INPUT_CHARACTERS:
            message = f"The {field_name} is longer than {_MAX_INPUT_CHARACTERS:,} characters. Shorten it."
            return str(alert.format(message))
    return "" if texts[0].strip() else str(alert.format("Type a comment first."))
