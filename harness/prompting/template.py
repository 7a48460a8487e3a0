"""Jinja prompt templates. They are sandboxed and strict, and data reaches them only as variables."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import FileSystemLoader, StrictUndefined, TemplateNotFound, TemplateSyntaxError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from harness.core.benchmark import Benchmark
from harness.core.errors import InputError
from harness.core.paths import prepend_base_directory, resolve_path
from harness.core.serialization import hash_json
from harness.prompting.label_names import resolve_label_names
from harness.tasks.kind import IncludeOverrides

BUILT_IN_TEMPLATE_DIRECTORY = Path(str(files("harness.prompts")))
TEMPLATE_VARIABLES = (
    "about, task, question, labels, descriptions, aliases, multi, no_label, checklist, examples, context "
    "and text"
)
# The expansion of `--prompt all`. It omits `single`, whose examples have no context, unlike the others'.
ALL_TEMPLATE_NAMES = ("chat", "brief", "codebook", "question", "tagged")


def resolve_template_names(
    prompt_option: str | Path | Sequence[str | Path], base_directory: Path = Path()
) -> list[str | Path]:
    """Return the distinct templates that `--prompt` names, in order, with paths under `base_directory`."""
    items = [prompt_option] if isinstance(prompt_option, str | Path) else prompt_option
    template_by_path: dict[Path, str | Path] = {}
    for item in items:
        for name in _expand_template_list(item, base_directory):
            is_built_in = str(name) in _list_built_in_templates()
            template = name if is_built_in else prepend_base_directory(name, base_directory)
            template_by_path.setdefault(_get_template_path(template).absolute(), template)
    if not template_by_path:
        raise InputError("--prompt is empty. Name a template, such as chat, or omit the option.")
    return list(template_by_path.values())


def _expand_template_list(item: str | Path, base_directory: Path) -> list[str | Path]:
    """Return the comma-separated names in `item`, unless it is a file's path, with "all" expanded."""
    if isinstance(item, Path):
        return [item]
    with suppress(OSError):  # A list can exceed the maximum length of a file name.
        if "," in item and resolve_path(item, base_directory).is_file():
            return [item]
    names: list[str | Path] = []
    for name in map(str.strip, item.split(",")):
        if name == "all":
            names += ALL_TEMPLATE_NAMES
        elif name:
            names.append(name)
    return names


def _list_built_in_templates() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILT_IN_TEMPLATE_DIRECTORY.glob("*.jinja"))}


def _get_template_path(name_or_path: str | Path) -> Path:
    return _list_built_in_templates().get(str(name_or_path), Path(name_or_path))


class _TemplateEnvironment(ImmutableSandboxedEnvironment):
    include_overrides: Mapping[str, str]

    def join_path(self, template: str, parent: str) -> str:
        """Return the file to load for an `include` of `template`."""
        return self.include_overrides.get(template, template)

    def make_globals(self, d: MutableMapping[str, Any] | None) -> MutableMapping[str, Any]:
        """Return a plain dict, since Jinja's ChainMap is slow to copy for every prompt and `include`."""
        return {**self.globals, **(d or {})}


class PromptTemplate:
    """A template whose body is the user message, and whose optional macro `system()` is the system message.

    `name` is the file's stem with a hash of `sources`, which holds its text and that of all it includes.
    """

    def __init__(
        self,
        name_or_path: str | Path,
        include_overrides: IncludeOverrides = (),
        variables: str = TEMPLATE_VARIABLES,
    ) -> None:
        """`include_overrides` come from the task's kind. `variables` are listed if rendering fails."""
        self._variable_names = variables
        self.path = _get_template_path(name_or_path)
        if not self.path.is_file():
            choices = ", ".join([*_list_built_in_templates(), "all"])
            raise InputError(
                f"No template '{name_or_path}' exists. Give a Jinja file's path, or one of: {choices}."
            )
        self._loader = FileSystemLoader([self.path.parent, BUILT_IN_TEMPLATE_DIRECTORY], encoding="utf-8-sig")
        self._environment = _TemplateEnvironment(
            loader=self._loader,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
            auto_reload=False,
        )
        self._environment.include_overrides = dict(include_overrides)
        # A prompt must be a pure function of its variables.
        del self._environment.filters["random"], self._environment.globals["lipsum"]
        self.sources: dict[str, str] = {}
        with self._translate_errors():
            self._template = self._environment.get_template(self.path.name)
            self._load_sources(self.path.name)
        self.name = f"{self.path.stem}-{hash_json(list(self.sources.values()))[:8]}"
        self.files = [self.path.parent / name for name in self.sources]
        self._label_names = self._parse_label_names(self.sources.values())

    def get_label_names(self, benchmark: Benchmark, task: str) -> dict[str, str]:
        """Return the template's name for each label of `task` that it renames."""
        return resolve_label_names(self._label_names, benchmark, self.path)[task]

    def render_user_message(self, variables: Mapping[str, Any]) -> str:
        with self._translate_errors():
            return self._template.render(variables).strip()

    def render_system_message(self, variables: Mapping[str, Any]) -> str:
        """Return the output of the macro `system()`, or "" if the template does not define it."""
        with self._translate_errors():
            macro = getattr(self._template.make_module(dict(variables)), "system", None)
            return str(macro()).strip() if macro else ""

    def _load_sources(self, name: str) -> None:
        """Add the text of the template `name` to `sources`, and recursively that of each file it includes."""
        source, _, _ = self._loader.get_source(self._environment, name)
        self.sources[name] = source
        for reference in meta.find_referenced_templates(self._environment.parse(source)):
            if reference is None:
                raise ValueError("it includes a file by a computed name; use a string literal")
            included_name = self._environment.join_path(reference, name)
            if included_name not in self.sources:
                self._load_sources(included_name)

    def _parse_label_names(self, sources: Iterable[str]) -> Mapping[Any, Any]:
        """Return the literal that `sources` assign to `label_names`, or an empty mapping.

        It is read from the syntax tree, because the variables that rendering needs depend on it.
        """
        trees = [self._environment.parse(source) for source in sources]
        target = nodes.Name("label_names", "store")
        assignment_count = sum(name == target for tree in trees for name in tree.find_all(nodes.Name))
        if not assignment_count:
            return {}
        top_level = [node for tree in trees for node in tree.body if isinstance(node, nodes.Assign)]
        value = next((assignment.node for assignment in top_level if assignment.target == target), None)
        if assignment_count == 1 and isinstance(value, nodes.Dict):
            with suppress(nodes.Impossible, TypeError):  # Some part of the value is not a constant.
                return value.as_const()
        raise InputError(
            f"The template {self.path} must set `label_names` once, outside any block, to a literal: "
            '{% set label_names = {"LABEL": "NAME"} %}, or for one task {"TASK": {"LABEL": "NAME"}}.'
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise any exception from Jinja as an InputError that names the template."""
        try:
            yield
        except TemplateSyntaxError as error:
            raise InputError(
                f"The template {self.path} has a syntax error on line {error.lineno}: {error.message}"
            ) from None
        except TemplateNotFound as error:
            raise InputError(
                f"The template {self.path} includes {error.name!r}, which was not found. "
                "Put that file in the same directory."
            ) from None
        except Exception as error:  # A template's expressions can raise any exception.
            raise InputError(
                f"The template {self.path} failed: {error}. It can use {self._variable_names}."
            ) from None
