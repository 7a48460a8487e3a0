"""The schema of a benchmark file (data sources, columns and tasks), and reading one."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from harness.core.config import ROMANISED
from harness.core.errors import InputError, quote_values
from harness.core.files import read_text
from harness.core.paths import resolve_path
from harness.core.text_normalization import normalize_nfkc

BUILT_IN_BENCHMARK_DIRECTORY = Path(__file__).with_name("benchmarks")
MAX_LABELS = 200
INVALID_LABEL = "Invalid"
NONE_LABEL = "none"
BENCHMARK_FILE_HINT = "`harness init FILE` writes a benchmark file with every key."
_MAX_REPORTED_ERRORS = 3

CellValue = bool | int | float | str
PositiveCount = Annotated[int, Field(ge=1)]
HoldoutFraction = Annotated[float, Field(ge=0, lt=0.5)]


def normalize_label(text: str) -> str:
    """Return `text` in NFKC form, case-folded, with whitespace collapsed and a trailing `.0` removed.

    A spreadsheet program adds that suffix to an integer label.
    """
    folded = " ".join(normalize_nfkc(text).casefold().split())
    return re.sub(r"(?<=\d)\.0+$", "", folded)


class _BenchmarkSection(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)


class TaskDefinition(_BenchmarkSection):
    """One [tasks.NAME] table. The rules that depend on `kind` are in that kind's `validate_task`."""

    kind: str = "single"
    column: str | None = None
    columns: tuple[str, ...] = ()  # in a multi-label task, one column per label
    # One column per annotator. A multi-label task may instead map each label to such columns.
    annotators: tuple[str, ...] | dict[str, tuple[str, ...]] = ()
    labels: tuple[str, ...] = Field(min_length=2, max_length=MAX_LABELS)
    values: tuple[CellValue | tuple[CellValue, ...], ...] = ()  # per label, its value or values in the data
    # The minimum fraction or count of votes at which a label applies; in a binary task, the first label.
    threshold: float | None = None
    voters: PositiveCount | str | None = None  # the number of annotators per row, or the column that holds it
    unlabelled: tuple[str, ...] = ()
    none: str = NONE_LABEL  # in a multi-label task, the response that no label applies
    question: str = ""
    descriptions: dict[str, str] = {}
    aliases: dict[str, tuple[str, ...]] = {}

    @model_validator(mode="before")
    @classmethod
    def _infer_labels(cls, fields: Any) -> Any:
        """Default `labels` to the names in `columns`, or else to the keys of `annotators`."""
        if not isinstance(fields, dict) or "labels" in fields:
            return fields
        labels = fields.get("columns")
        if not labels and isinstance(fields.get("annotators"), dict):
            labels = list(fields["annotators"])
        return fields | {"labels": labels} if labels else fields

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if not (self.column or self.columns or self.annotators):
            raise ValueError("a task needs `column`, `columns` or `annotators`")
        if self.voters is not None and (self.threshold is None or self.annotators):
            raise ValueError(
                "`voters` is for vote fractions or counts: it needs `threshold`, and no `annotators`"
            )
        if len(set(self.annotator_columns)) < len(self.annotator_columns):
            raise ValueError("`annotators` names a column twice")
        return self

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        pairs = {(normalize_label(value), index) for value, index in self.indexed_values}
        covers_all_labels = len(self.values) == len({index for _, index in pairs}) == len(self.labels)
        is_unambiguous = len({value for value, _ in pairs}) == len(pairs)
        if self.values and not (covers_all_labels and is_unambiguous):
            raise ValueError("`values` needs a distinct value, or a list of them, for each label")
        if unknown_labels := {*self.descriptions, *self.aliases} - {*self.labels}:
            raise ValueError(
                f"{quote_values(sorted(unknown_labels))} has a description or alias but is not in `labels`"
            )
        keys = [normalize_label(name) for name, _ in self.indexed_names]
        if "" in keys or len(set(keys)) < len(keys):
            raise ValueError("labels and aliases must differ in more than letter case, and not be empty")
        if INVALID_LABEL in self.labels:
            raise ValueError(f"{INVALID_LABEL!r} marks invalid responses; write that label in lower case")
        return self

    @property
    def annotator_columns(self) -> list[str]:
        if isinstance(self.annotators, dict):
            return [column for columns in self.annotators.values() for column in columns]
        return list(self.annotators)

    @property
    def gold_columns(self) -> list[str]:
        """The required columns. The annotator columns are optional if there are gold label columns."""
        label_columns = [self.column] if self.column else list(self.columns)
        voter_count_columns = [self.voters] if isinstance(self.voters, str) else []
        return (label_columns or self.annotator_columns) + voter_count_columns

    @property
    def indexed_names(self) -> list[tuple[str, int]]:
        """Every label and alias, with the index of the label that it names."""
        return [
            (name, index)
            for index, label in enumerate(self.labels)
            for name in (label, *self.aliases.get(label, ()))
        ]

    @property
    def indexed_values(self) -> list[tuple[str, int]]:
        """Each of `values`, with the index of the label that it stands for."""
        values_by_label = [values if isinstance(values, tuple) else (values,) for values in self.values]
        return [(str(value), index) for index, values in enumerate(values_by_label) for value in values]

    @property
    def index_by_normalized_label(self) -> dict[str, int]:
        """The label index of every label, alias and value, keyed by its `normalize_label` form."""
        return {normalize_label(name): index for name, index in self.indexed_names + self.indexed_values}

    def find_label_index(self, name: str) -> int | None:
        """Return the index of the label that has `name` as its name, alias or value, or None."""
        normalized_name = normalize_label(name)
        normalized_labels = [*map(normalize_label, self.labels)]
        # Names take precedence: with labels 1 to 5 stored as 0 to 4, "1" is also the value of label 2.
        if normalized_name in normalized_labels:
            return normalized_labels.index(normalized_name)
        return self.index_by_normalized_label.get(normalized_name)


class HoldoutSection(_BenchmarkSection):
    """The stratified hold-out splits to take from `train` if the source lacks them, as fractions of it."""

    seed: int = Field(default=42, ge=0, lt=2**32)
    test: HoldoutFraction = 0
    validation: HoldoutFraction = 0


class DataSection(_BenchmarkSection):
    """The [data] table: a dataset on the Hugging Face Hub, or one file per split."""

    hub: str | None = None
    config: str | None = None
    revision: str | None = None
    directory: str | None = None
    train: Path | None = None
    validation: Path | None = None
    test: Path | None = None
    header: tuple[str, ...] = ()  # for files with no header row
    carve: HoldoutSection = HoldoutSection()


class ColumnsSection(_BenchmarkSection):
    """The [columns] table: the columns that all tasks share."""

    text: str = "text"
    id: str | None = None
    group: str | None = None
    slices: tuple[str, ...] = ()


class ParserKeywords(_BenchmarkSection):
    """The [words] table: one language's keywords for parsing responses. They never reach the prompt."""

    markers: tuple[str, ...] = ()  # "Answer" in "Answer: X"
    final_markers: tuple[str, ...] = ()  # "Final answer": whatever comes before it is a draft
    asides: tuple[str, ...] = ()  # "Example" in "Example: X", where X is not the predicted label
    negations: tuple[str, ...] = ()  # "not", before the label or after it
    hedges: tuple[str, ...] = ()  # "maybe"
    before_label: tuple[str, ...] = ()  # "is" in "It is X"
    after_label: tuple[str, ...] = ()  # the same, where the verb comes last
    because: tuple[str, ...] = ()  # "because" in "X because it insults"
    retractions: tuple[str, ...] = ()  # "actually"
    refusals: tuple[str, ...] = ()  # "I cannot"
    yes: tuple[str, ...] = ()
    no: tuple[str, ...] = ()
    nothing: tuple[str, ...] = ()  # "none", as the response in a multi-label task
    conjunctions: tuple[str, ...] = ()  # "and" in "X and Y"

    @model_validator(mode="after")
    def _check_words(self) -> Self:
        if any(not word.strip() for _, words in self for word in words):
            raise ValueError("a word cannot be empty")
        if (self.before_label or self.after_label) and not self.negations:
            raise ValueError(
                '`before_label` and `after_label` need `negations`, or "it is not X" could be parsed as X'
            )
        return self


class Benchmark(_BenchmarkSection):
    """A validated benchmark file. The field names here and in its sections are the file's keys."""

    name: str
    about: str = "texts"
    clean: Literal["none", "social"] = "none"
    data: DataSection = DataSection()
    columns: ColumnsSection = ColumnsSection()
    context: dict[str, str] = {}
    tasks: dict[str, TaskDefinition] = Field(min_length=1)
    words: ParserKeywords = ParserKeywords()

    def resolve_context_fields(self, level: str | None) -> tuple[str, ...]:
        """Return the fields of a `--context` level such as `title+description`, in the benchmark's order."""
        requested_fields = parse_context_level(level)
        available_fields = list(self.context)
        if self.is_derived_field(ROMANISED):
            available_fields.append(ROMANISED)
        fields = tuple(name for name in available_fields if name.casefold() in requested_fields)
        if len(fields) < len(requested_fields):
            choices = quote_values(["none", *available_fields])
            raise InputError(f"{self.name} has no context {level!r}. Choose from: {choices}.")
        return fields

    def is_derived_field(self, field: str) -> bool:
        """Return whether a context field is computed from the text. A column of that name overrides it."""
        return field == ROMANISED and field not in map(str.casefold, self.context)

    def resolve_task_names(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return the tasks that match `names` case-insensitively, or all tasks if `names` is empty."""
        task_by_key = {task.casefold(): task for task in self.tasks}
        requested_keys = {name.casefold() for name in names} or task_by_key.keys()
        if unknown_keys := requested_keys - task_by_key.keys():
            raise InputError(
                f"{self.name} has no task {quote_values(sorted(unknown_keys))}. "
                f"Choose from: {quote_values(self.tasks)}."
            )
        return tuple(task for key, task in task_by_key.items() if key in requested_keys)


def read_benchmark(name_or_path: str | Path, base_directory: Path = Path()) -> Benchmark:
    """Return a built-in benchmark or a benchmark file, with its data paths resolved against the file."""
    path = resolve_benchmark_path(name_or_path, base_directory)
    if not path.is_file():
        names = ", ".join(_list_built_in_benchmarks())
        raise InputError(
            f"There is no benchmark '{name_or_path}'. Give a benchmark file, or one of: {names}."
        )
    try:
        benchmark = validate_benchmark(tomllib.loads(read_text(path)), str(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    split_paths = {key: path.parent / value for key, value in benchmark.data if isinstance(value, Path)}
    return benchmark.model_copy(update={"data": benchmark.data.model_copy(update=split_paths)})


def validate_benchmark(fields: dict[str, Any], source: str) -> Benchmark:
    """Return `fields` as a Benchmark, or raise an InputError that names `source` and the invalid keys."""
    try:
        return Benchmark.model_validate(fields)
    except ValidationError as error:
        messages = []
        for detail in error.errors()[:_MAX_REPORTED_ERRORS]:
            key = ".".join(map(str, detail["loc"]))
            message = detail["msg"].removeprefix("Value error, ").replace("a valid tuple", "a list in [ ]")
            messages.append(f"{key}: {message}")
        raise InputError(f"{source}: {'; '.join(messages)}. {BENCHMARK_FILE_HINT}") from None


def resolve_benchmark_path(name_or_path: str | Path, base_directory: Path = Path()) -> Path:
    """Return the file of a built-in benchmark, the given file, or the given directory's benchmark.toml."""
    built_in_path = _list_built_in_benchmarks().get(str(name_or_path).lower())
    path = built_in_path or resolve_path(name_or_path, base_directory)
    return path / "benchmark.toml" if path.is_dir() else path


def parse_context_level(level: str | None) -> set[str]:
    """Return the case-folded field names of a level such as `title+description`. `none` has no fields."""
    return {name.strip().casefold() for name in (level or "none").split("+")} - {"none"}


def _list_built_in_benchmarks() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILT_IN_BENCHMARK_DIRECTORY.glob("*.toml"))}
