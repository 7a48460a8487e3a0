"""Loads the Jinja templates of web pages, which escape users' and models' text."""

import re

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from harness.core.console import escape_control_characters
from harness.rendering.table import truncate_middle


def load_html_template(package: str, name: str) -> Template:
    """Return the Jinja template `name` of `package`, which also holds every file that it includes."""
    environment = Environment(
        loader=PackageLoader(package, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_escape_template_value,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    environment.filters |= {
        "insert_word_breaks": _insert_word_breaks,
        "percent": "{:.1%}".format,
        "truncate_middle": truncate_middle,
    }
    return environment.get_template(name)


def _insert_word_breaks(text: str) -> Markup:
    """Return `text` with a line break opportunity before each plus sign, as in "title+description"."""
    return Markup("<wbr>").join(re.split(r"(?<=\w)(?=\+)", escape_control_characters(text)))


def _escape_template_value(value: object) -> object:
    """Return `value` with its control characters escaped, since they can hide or reorder adjacent text."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return escape_control_characters(value)
    return value
