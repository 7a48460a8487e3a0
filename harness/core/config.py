"""A command's configuration as parsed, immutable values. The layers below the commands receive only these."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from harness.core.protocols import ModelConfig, RetryPolicy

InvalidPolicy = Literal["error", "miss"]  # how an invalid response is scored
StringPairs = tuple[tuple[str, str], ...]
CopyCounts = tuple[tuple[str, int], ...]  # pairs of a label, or LABEL_WILDCARD, and a number of copies
METRIC_NAMES = ("macro_f1", "micro_f1", "weighted_f1", "accuracy", "mcc", "auroc")
TYPOS = "typos"
ROMANISED = "romanised"  # also a context field that every benchmark has
PERTURBATION_KINDS = (TYPOS, "leet", "homoglyphs", "spacing", ROMANISED)
LABEL_WILDCARD = "*"
# The options that control how API requests are sent. None of them changes a response or a key.
SCHEDULER_OPTIONS = (
    "concurrency",
    "rpm",
    "max_retries",
    "timeout",
    "outage_timeout",
    "batch",
    "abandon_batches",
    "accept_failed",
)
DEFAULT_CHECKPOINT_INTERVAL = 300  # seconds


@dataclass(frozen=True)
class DataSpec:
    """The dataset to load, and its column names."""

    benchmark: str | Path | None = None
    data: Any = None  # a path, a Hub id, a DataFrame, or DataFrames by split
    text_column: str | None = None
    label_column: str | None = None
    id_column: str | None = None
    header: tuple[str, ...] = ()
    base_directory: Path = Path()  # of a relative `benchmark`; `data` is already resolved against it

    @property
    def is_given(self) -> bool:
        return self.benchmark is not None or self.data is not None


@dataclass(frozen=True)
class SampleSpec:
    """The subset of a benchmark to use. An empty field applies no filter."""

    tasks: tuple[str, ...] = ()
    split: str | None = None
    limit: int | None = None


@dataclass(frozen=True)
class Metric:
    name: str = "macro_f1"  # one of METRIC_NAMES, or "f1"
    label: str | None = None  # the class that "f1" scores

    def __str__(self) -> str:
        return self.name if self.label is None else f"{self.name}:{self.label}"

    @property
    def min_value(self) -> float:
        """The lower bound of the metric's range. The upper bound is always 1."""
        return -1 if self.name == "mcc" else 0


@dataclass(frozen=True)
class ScoringSpec:
    invalid_policy: InvalidPolicy = "error"
    metric: Metric = Metric()


@dataclass(frozen=True)
class RowFilter:
    """A filter that keeps the rows whose cell in `column` matches the shell pattern `pattern`."""

    column: str
    pattern: str


@dataclass(frozen=True)
class RunQuery:
    """Which runs and prediction files to load, and how to filter them.

    `data` and `samples` select among a directory's runs, and provide an external file's gold labels.
    """

    runs_directory: Path
    data: DataSpec
    samples: SampleSpec
    reparse: bool = False
    row_filters: tuple[RowFilter, ...] = ()
    slice_columns: tuple[str, ...] = ()  # each is one column, or several joined by +
    prediction_column: str | None = None
    label_map: StringPairs = ()
    display_names: StringPairs = ()  # pairs of a model name and its name in tables
    prediction_header: tuple[str, ...] = ()  # for external prediction files with no header row


@dataclass(frozen=True)
class SchedulerConfig:
    """The settings for sending requests. None of them can change a response."""

    batch: bool = False
    concurrency: int | None = None
    rpm: float | None = None
    max_cost: float | None = None
    accept_failed: bool = False
    abandon_batches: bool = False
    retry_policy: RetryPolicy = field(default_factory=RetryPolicy)


@dataclass(frozen=True)
class PerturbationSpec:
    """A text perturbation, for a robustness test or for augmentation."""

    rate: float  # the fraction of words to change
    synonyms: str | Path | None = None
    kind: str = TYPOS  # one of PERTURBATION_KINDS


@dataclass(frozen=True)
class ModelSpec:
    """An existing model, either prompted or already trained."""

    source: object  # a name, a path, a Provider or a function
    settings: ModelConfig = field(default_factory=ModelConfig)
    replicas: int = 1
    snapshot: str | None = None  # accept only the responses that the server reports under this name
    label_map: StringPairs = ()
    scheduler_options: tuple[str, ...] = ()  # those of SCHEDULER_OPTIONS that were given


@dataclass(frozen=True)
class PromptSpec:
    """A prompt variant: its template, few-shot examples and calibration."""

    template: str | Path = "chat"
    shots: int = 0
    per_label: bool = False  # whether `shots` is the count per label, rather than the total
    select: str = "rotate"
    calibrate: bool = False
    scored: bool = False  # whether label probabilities are requested, which changes a multi-label prompt


@dataclass(frozen=True)
class TrainingConfig:
    """The training hyperparameters.

    A system key omits the fields that have these defaults, so neither a field's name nor its default may
    change. The default of the corresponding option may.
    """

    class_weights: str = "sqrt"
    offsets: str = "fitted"
    multi_task: bool = False
    max_length: int = 256
    learning_rate: float | None = None
    weight_decay: float = 0.01
    warmup: float = 0.1
    epochs: int | None = None
    patience: int = 2
    batch_size: int = 32
    dtype: str = "auto"
    accumulate: int = 1  # the number of batches whose gradients are accumulated per step
    average_weights: bool = False  # whether an epoch's weights are averaged over its steps

    @property
    def effective_batch_size(self) -> int:
        return self.batch_size * self.accumulate


@dataclass(frozen=True)
class RecipeSpec:
    """A model to train."""

    model: str
    training_config: TrainingConfig = TrainingConfig()
    augment: tuple[PerturbationSpec, ...] = ()
    embeddings: str | None = None  # a file of word vectors, or an encoder
    freeze_encoder: bool = False  # whether to train only a linear probe on the encoder
    train_size: int | None = None
    copies_by_label: CopyCounts = ()  # the copies of a row that each perturbation in `augment` adds
    row_filters: tuple[RowFilter, ...] = ()  # on the training and validation rows
    # This is not part of `training_config`, since it does not affect the weights.
    checkpoint_interval: float = DEFAULT_CHECKPOINT_INTERVAL
    base_directory: Path = Path()  # of a `model` or `embeddings` that is a relative path


@dataclass(frozen=True)
class EscalationSpec:
    """The second model of a cascade, and the fraction of the samples that it receives."""

    model: ModelSpec
    fraction: float


@dataclass(frozen=True)
class Trial:
    """One combination of the values in a command's grid."""

    model: ModelSpec | RecipeSpec
    prompt: PromptSpec = PromptSpec()
    context: str | None = None  # a level such as "title+description"; None without --context
    seed: int = 0
    perturbation: PerturbationSpec | None = None  # of the evaluation split
    escalation: EscalationSpec | None = None
