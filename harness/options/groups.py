"""The option groups, which a command's options class combines by inheritance.

The order of the fields, and so of the base classes, is the order of the flags in a run's recorded command.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

from harness.core.config import DEFAULT_CHECKPOINT_INTERVAL, METRIC_NAMES, PERTURBATION_KINDS, InvalidPolicy
from harness.core.protocols import RetryPolicy
from harness.options.fields import (
    CommaList,
    Options,
    Section,
    Sources,
    declare_flag,
    declare_option,
    declare_positional_option,
    get_option_fields,
)

Model = str | Path | Callable[..., str] | object  # `object` stands for a `harness.Provider`

_DTYPES = ("auto", "bfloat16", "float16", "float32")
_MAX_TIMEOUT_SECONDS = 86_400


@dataclass(frozen=True)
class OutputOptions(Options):
    """The output file of a command that prints tables."""

    output: str | Path | None = declare_option(
        None,
        "also write the results to this .tex, .md, .html, .txt, .csv, .json or .xlsx file",
        Section.OUTPUT,
        metavar="FILE",
    )

    @property
    def writes_tables(self) -> bool:
        """Whether `output` is set and receives the tables. `report`, for one, redeclares it for its page."""
        return self.output is not None and get_option_fields(OutputOptions)[0] in fields(self)


@dataclass(frozen=True)
class RankingOptions(Options):
    top: int | None = declare_option(
        None, "show only the N best systems", Section.OUTPUT, type=int, minimum=1, metavar="N"
    )


@dataclass(frozen=True)
class HeaderOptions(Options):
    header: CommaList = declare_option(
        (), "the column names of a file that has no header row", Section.COLUMNS, metavar="A,B,C"
    )


@dataclass(frozen=True)
class ColumnOptions(HeaderOptions):
    text_column: str | None = declare_option(
        None, "the text column (default: the benchmark's, or 'text')", Section.COLUMNS, metavar="NAME"
    )
    label_column: str | None = declare_option(
        None, "the label column of your own data (default: 'label')", Section.COLUMNS, metavar="NAME"
    )
    id_column: str | None = declare_option(
        None, "the column of unique ids (default: id, or the row number)", Section.COLUMNS, metavar="NAME"
    )


@dataclass(frozen=True)
class DataOptions(ColumnOptions):
    """The dataset to load."""

    benchmark: str | Path | None = declare_option(
        None,
        "a benchmark file, or a built-in benchmark: tiald (default), davidson, hatecheck, "
        "olid-br[-categories], told-br[-categories] or demo",
        Section.DATA,
    )
    data: Any = declare_option(
        None,
        "a directory of train, validation and test files, a single data file, a quoted pattern such as "
        "'DIRECTORY/*.csv', or a Hugging Face dataset id",
        Section.DATA,
        metavar="PATH",
    )


@dataclass(frozen=True)
class SubsetOptions(DataOptions):
    """The tasks and samples to use from the dataset."""

    task: CommaList = declare_option((), "the tasks to use, separated by commas (default: all)", Section.DATA)
    split: str | None = declare_option(
        None,
        "the split to use (default: test); 'all' selects every row of a single data file",
        Section.DATA,
        choices=("train", "validation", "test", "all"),
    )
    limit: int | None = declare_option(
        None, "use a deterministic subsample of N rows", Section.DATA, type=int, minimum=1, metavar="N"
    )


@dataclass(frozen=True)
class StoreOptions(Options):
    runs_dir: str | Path = declare_option(
        "runs", "the directory of the runs and the response cache", Section.OUTPUT, metavar="DIRECTORY"
    )


@dataclass(frozen=True)
class NameOptions(Options):
    names: CommaList | Mapping[str, str] = declare_option(
        (), "display names for models in tables", Section.OUTPUT, metavar="MODEL=NAME,..."
    )


@dataclass(frozen=True)
class ScoringOptions(NameOptions, StoreOptions):
    invalid: InvalidPolicy = declare_option(
        "error",
        "count an invalid response as a wrong label, or only as a false negative",
        Section.SCORING,
        choices=("error", "miss"),
    )
    metric: str = declare_option(
        "macro_f1", f"the main metric: {', '.join(METRIC_NAMES)} or f1:LABEL", Section.SCORING, metavar="NAME"
    )


@dataclass(frozen=True)
class RunQueryOptions(SubsetOptions, ScoringOptions):
    """The options that select stored runs and score them."""


@dataclass(frozen=True)
class SliceOptions(Options):
    by: CommaList = declare_option(
        (), "break down the results by these slices; A+B crosses two", Section.SCORING, metavar="SLICE"
    )
    where: str | Sequence[str] = declare_option(
        (),
        "keep only the samples that match a shell pattern; may be repeated",
        Section.SCORING,
        action="append",
        metavar="COLUMN=PATTERN",
    )


@dataclass(frozen=True)
class MapOptions(Options):
    map: CommaList | Mapping[str, str] = declare_option(
        (),
        "map the labels of a trained model or an external prediction file to the benchmark's, many to one",
        Section.DATA,
        metavar="FROM=TO,...",
    )


@dataclass(frozen=True)
class ExternalFileOptions(MapOptions):
    reparse: bool = declare_flag("parse the file's raw responses with harness's parser", Section.EXTERNAL)
    prediction_column: str | None = declare_option(
        None, "the column that holds the file's predictions", Section.EXTERNAL, metavar="NAME"
    )


@dataclass(frozen=True)
class ReadOptions(ExternalFileOptions, SliceOptions, SubsetOptions, ScoringOptions):
    """The options for loading and scoring runs and external prediction files."""


@dataclass(frozen=True)
class PoolOptions(Options):
    pool_prompts: bool = declare_flag(
        "treat a model's prompt variants as repeats, so that confidence intervals include their variance",
        Section.SCORING,
    )


@dataclass(frozen=True)
class SourceOptions(ReadOptions):
    sources: Sources = declare_positional_option(
        (),
        "runs, prediction files, or directories of them (default: the runs directory)",
        nargs="*",
        positional=True,
        metavar="FILE_OR_RUN",
    )


@dataclass(frozen=True)
class InputOptions(SubsetOptions):
    """The options that determine a model's input, whether it is prompted or trained."""

    context: CommaList | None = declare_option(
        None,
        "the context to add to each text: none (default), or fields joined by +, such as title+description; "
        "the field romanised is the text in Latin script; commas make a grid",
        Section.DATA,
    )
    seed: int = declare_option(
        0,
        "the first random seed (default: 0)",
        Section.REPEATS,
        type=int,
        minimum=0,
        maximum=2**31,
        metavar="N",
    )


@dataclass(frozen=True)
class RepeatOptions(OutputOptions, SliceOptions, InputOptions, ScoringOptions):
    """The options of the commands that create runs, repeated over seeds and perturbations."""

    seeds: int = declare_option(
        1,
        "the number of repeats, with consecutive seeds",
        Section.REPEATS,
        type=int,
        minimum=1,
        maximum=1000,
        metavar="N",
    )
    perturb: bool = declare_flag(
        "also score a perturbed copy of the split, and compare the scores", Section.ROBUSTNESS
    )
    perturbation: CommaList = declare_option(
        (),
        f"the perturbations to apply, from {', '.join(PERTURBATION_KINDS)} (default: typos); commas make a "
        "grid; implies --perturb",
        Section.ROBUSTNESS,
        metavar="NAMES",
    )
    noise: float = declare_option(
        0.2,
        "the fraction of words that --perturb and --augment change",
        Section.ROBUSTNESS,
        type=float,
        minimum=0,
        maximum=1,
        metavar="FRACTION",
    )
    synonyms: str | Path | None = declare_option(
        None,
        "synonyms for the typos perturbation, one group per line (default: a short English list)",
        Section.ROBUSTNESS,
        metavar="FILE",
    )


@dataclass(frozen=True)
class PromptOptions(InputOptions):
    """The prompt template and its few-shot examples."""

    shots: int | str | Sequence[int] | None = declare_option(
        None,
        "the total number of few-shot examples, distributed over the labels (default: 0); commas make a grid",
        Section.PROMPT,
        metavar="N",
    )
    shots_per_label: int | None = declare_option(
        None,
        "the number of few-shot examples of each label",
        Section.PROMPT,
        type=int,
        minimum=1,
        metavar="N",
    )
    select: str = declare_option(
        "rotate",
        "how to select few-shot examples: one set per block of samples, one set for all, a random set "
        "per sample, or the nearest neighbours",
        Section.PROMPT,
        choices=("rotate", "fixed", "random", "nearest"),
    )
    prompt: str | Path | Sequence[str | Path] = declare_option(
        "chat",
        "a built-in prompt template, 'all', or your own Jinja file; commas make a grid",
        Section.PROMPT,
        metavar="FILE",
    )
    decode: str = declare_option(
        "generate",
        "generate free text, constrain the response to a label, or score each label's probability",
        Section.DECODING,
        choices=("generate", "constrained", "score"),
    )


@dataclass(frozen=True)
class InferenceOptions(StoreOptions):
    """The decoding, connection and cost settings of the commands that send requests."""

    temperature: float | None = declare_option(
        None,
        "the sampling temperature (default: 0, if the model supports it)",
        Section.DECODING,
        type=float,
        minimum=0,
        maximum=2,
        metavar="T",
    )
    max_tokens: int | None = declare_option(
        None,
        "the maximum number of tokens in a response, including reasoning tokens",
        Section.DECODING,
        type=int,
        minimum=1,
        metavar="N",
    )
    reasoning_effort: str | None = declare_option(
        None,
        "the effort of a reasoning model (default: the minimum that it supports)",
        Section.DECODING,
        metavar="LEVEL",
    )
    base_url: str | None = declare_option(
        None, "the URL of an OpenAI-compatible server", Section.MODEL, metavar="URL"
    )
    api_key_env: str | None = declare_option(
        None, "the environment variable that holds the API key", Section.MODEL, metavar="NAME"
    )
    concurrency: int | None = declare_option(
        None,
        "the maximum number of concurrent requests per model (default: adaptive)",
        Section.REQUESTS,
        type=int,
        minimum=1,
        metavar="N",
    )
    rpm: float | None = declare_option(
        None,
        "the maximum number of requests per minute per model (default: adaptive)",
        Section.REQUESTS,
        type=float,
        minimum=0.1,
        metavar="N",
    )
    max_retries: int = declare_option(
        RetryPolicy.max_retries,
        "the maximum number of retries of a failed request",
        Section.REQUESTS,
        type=int,
        minimum=0,
        metavar="N",
    )
    timeout: float = declare_option(
        RetryPolicy.request_timeout,
        "the time to wait for a response before retrying",
        Section.REQUESTS,
        type=float,
        minimum=0.001,
        maximum=_MAX_TIMEOUT_SECONDS,
        metavar="SECONDS",
    )
    outage_timeout: float = declare_option(
        RetryPolicy.outage_timeout,
        "the time to keep sending probe requests while every request fails",
        Section.REQUESTS,
        type=float,
        minimum=0,
        maximum=_MAX_TIMEOUT_SECONDS,
        metavar="SECONDS",
    )
    batch: bool = declare_flag("use the provider's batch API, at half the price", Section.COST)
    abandon_batches: bool = declare_flag(
        "resend the requests of an earlier batch whose results cannot be read; they are billed again",
        Section.COST,
    )
    accept_failed: bool = declare_flag(
        "count samples whose requests keep failing as invalid responses", Section.REQUESTS
    )
    max_cost: float | None = declare_option(
        None,
        "the maximum cost of this command, in US dollars",
        Section.COST,
        type=float,
        minimum=0,
        metavar="USD",
    )
    dry_run: bool = declare_flag(
        "estimate the requests, tokens and cost, without sending a request", Section.COST
    )
    dtype: str = declare_option(
        "auto",
        "the data type of the model's weights; int8 quantizes them",
        Section.LOCAL,
        choices=(*_DTYPES, "int8"),
    )


@dataclass(frozen=True)
class ModelOptions(MapOptions, PromptOptions, InferenceOptions):
    """The options of the commands that classify with an existing model, prompted or trained."""

    calibrate: bool = declare_flag(
        "correct the model's label bias, as estimated on the validation split; implies --decode score",
        Section.DECODING,
    )
    escalate: Any = declare_option(
        None,
        "a second model, for the samples on which --model is least confident",
        Section.CASCADE,
        metavar="MODEL",
    )
    share: float | str | Sequence[float] | None = declare_option(
        None,
        "the fraction of the samples to send to --escalate (default: 0.25)",
        Section.CASCADE,
        metavar="FRACTION",
    )
    snapshot: str | None = declare_option(
        None,
        "use only the responses that the server reports under this model name",
        Section.MODEL,
        metavar="NAME",
    )
    engine_arg: Sequence[str] | Mapping[str, Any] | None = declare_option(
        None,
        "an argument for the vLLM engine; may be repeated",
        Section.LOCAL,
        action="append",
        metavar="KEY=VALUE",
    )
    replicas: int = declare_option(
        1,
        "the number of model replicas on a Ray cluster",
        Section.LOCAL,
        type=int,
        minimum=1,
        maximum=1024,
        metavar="N",
    )


@dataclass(frozen=True)
class TrainOptions(RepeatOptions):
    """The options of `harness train`. They are declared here because `sweep` builds recipes from them."""

    examples = (
        "harness train --model majority,tfidf --benchmark demo",
        "harness train --model tfidf --data mine.csv --train-size 32,128,all",
        "harness train --model FacebookAI/roberta-base --benchmark davidson --seeds 3",
    )

    model: CommaList | Path = declare_positional_option(
        MISSING,
        "majority, tfidf, tfidf-nb, bilstm, bilstm-transformer, or an encoder's Hugging Face id or "
        "directory; commas make a grid",
        Section.MODEL,
        required=True,
    )
    frozen: bool = declare_flag("freeze the encoder, and fit a linear probe on its embeddings", Section.MODEL)
    train_size: int | str | Sequence[int] | None = declare_option(
        None,
        "the number of training rows, or 'all'; commas make a learning curve",
        Section.TRAINING,
        metavar="N",
    )
    train_where: CommaList = declare_option(
        (),
        "keep only the training and validation rows that match a shell pattern; may be repeated",
        Section.TRAINING,
        action="append",
        metavar="COLUMN=PATTERN",
    )
    multi_task: bool = declare_flag("train one neural model with a head per task", Section.MODEL)
    class_weights: str = declare_option(
        "sqrt",
        "weight the classes equally, by inverse frequency, or by its square root",
        Section.TRAINING,
        choices=("none", "balanced", "sqrt"),
    )
    offsets: str = declare_option(
        "fitted",
        "whether to fit per-class decision offsets on the validation split",
        Section.TRAINING,
        choices=("fitted", "none"),
    )
    augment: bool | CommaList = declare_option(
        False,
        "add a perturbed copy of each training row, with typos (default) or with any names that "
        "--perturbation accepts",
        Section.ROBUSTNESS,
        nargs="?",
        const=True,
        metavar="NAMES",
    )
    copies: int | CommaList | Mapping[str, int] = declare_option(
        (),
        "the number of copies of a row per augmentation: N, counts by label such as hate=2,neither=1, or "
        "'balanced' to add typos to the minority classes only; implies --augment",
        Section.ROBUSTNESS,
        metavar="N",
    )
    embeddings: str | Path | None = declare_option(
        None,
        "a BiLSTM's embeddings: a fastText or word2vec file, or an encoder's Hugging Face id or directory",
        Section.MODEL,
        metavar="SOURCE",
    )
    max_length: int = declare_option(
        256,
        "the maximum number of tokens of a text with its context",
        Section.NEURAL,
        type=int,
        minimum=8,
        maximum=8192,
        metavar="N",
    )
    learning_rate: float | None = declare_option(
        None,
        "the peak learning rate (default: 3e-5; 2e-3 for bilstm, and 5e-4 for bilstm-transformer)",
        Section.NEURAL,
        type=float,
        minimum=0,
        maximum=1,
        metavar="RATE",
    )
    weight_decay: float = declare_option(
        0.01, "AdamW's weight decay", Section.NEURAL, type=float, minimum=0, maximum=1, metavar="RATE"
    )
    warmup: float = declare_option(
        0.1,
        "the fraction of the steps used for learning-rate warmup",
        Section.NEURAL,
        type=float,
        minimum=0,
        maximum=1,
        metavar="FRACTION",
    )
    epochs: int | None = declare_option(
        None,
        "the maximum number of epochs (default: 3, or 8 for a BiLSTM; more for a small training set)",
        Section.NEURAL,
        type=int,
        minimum=1,
        maximum=1000,
        metavar="N",
    )
    patience: int = declare_option(
        2,
        "stop early after N epochs without a better validation macro-F1",
        Section.NEURAL,
        type=int,
        minimum=1,
        metavar="N",
    )
    batch_size: int = declare_option(
        32, "the number of samples per batch", Section.NEURAL, type=int, minimum=1, metavar="N"
    )
    accumulate: int = declare_option(
        1,
        "the number of batches whose gradients are accumulated per step",
        Section.NEURAL,
        type=int,
        minimum=1,
        metavar="N",
    )
    average_weights: bool = declare_flag(
        "keep the weights averaged over the best epoch, instead of those at its end", Section.NEURAL
    )
    dtype: str = declare_option("auto", "the data type of the computations", Section.NEURAL, choices=_DTYPES)
    checkpoint_interval: float = declare_option(
        DEFAULT_CHECKPOINT_INTERVAL,
        "the time between checkpoints within an epoch",
        Section.NEURAL,
        type=float,
        minimum=0,
        metavar="SECONDS",
    )
