"""The prompt templates of `caption`: one to draft a description from frames, and one to refine the draft."""

from pathlib import Path

from harness.core.errors import InputError
from harness.core.protocols import Message
from harness.prompting.template import BUILT_IN_TEMPLATE_DIRECTORY, PromptTemplate

_DRAFT_SENTINEL = "\U0010fff0"  # a private-use character, which no template contains


def load_draft_template(path: str | Path | None) -> PromptTemplate:
    """Return the template at `path`, or the built-in one. It must render a user message for every kind."""
    template = _load_template(path, default_name="describe", variables="kind")
    for kind in ("video", "image"):
        if not render_caption_messages(template, kind=kind)[-1]["content"]:
            raise InputError(
                f"The template {template.path} renders an empty message if kind is {kind!r}. "
                "Add an instruction for that kind."
            )
    return template


def load_refinement_template(path: str | Path | None) -> PromptTemplate:
    """Return the template at `path`, or the built-in one. Its user message must contain the draft."""
    template = _load_template(path, default_name="refine", variables="draft, title and kind")
    messages = render_caption_messages(template, draft=_DRAFT_SENTINEL, title="title", kind="video")
    if _DRAFT_SENTINEL not in messages[-1]["content"]:
        raise InputError(
            f"The template {template.path} does not include the draft. Add {{{{ draft }}}} to it."
        )
    return template


def render_caption_messages(template: PromptTemplate, **variables: str) -> list[Message]:
    messages: list[Message] = []
    if system_message := template.render_system_message(variables):
        messages.append({"role": "system", "content": system_message})
    messages.append({"role": "user", "content": template.render_user_message(variables)})
    return messages


def _load_template(path: str | Path | None, default_name: str, variables: str) -> PromptTemplate:
    """`variables` lists the template's variables for error messages."""
    default_path = BUILT_IN_TEMPLATE_DIRECTORY / "captions" / f"{default_name}.jinja"
    template_path = Path(path).absolute() if path else default_path
    if not template_path.is_file():
        raise InputError(
            f"The template '{path}' does not exist. Pass the path of a Jinja file, or omit the option."
        )
    return PromptTemplate(template_path, variables=variables)
