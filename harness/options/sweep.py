"""Converting options to the specs of `harness.core.config`, and expanding a sweep into its trials.

This is the only module that parses the text of option values.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from itertools import product, starmap
from pathlib import Path
from typing import Any

from harness.core.config import (
    LABEL_WILDCARD,
    METRIC_NAMES,
    PERTURBATION_KINDS,
    SCHEDULER_OPTIONS,
    TYPOS,
    CopyCounts,
    DataSpec,
    EscalationSpec,
    Metric,
    ModelSpec,
    PerturbationSpec,
    PromptSpec,
    RecipeSpec,
    RowFilter,
    RunQuery,
    SampleSpec,
    SchedulerConfig,
    ScoringSpec,
    StringPairs,
    TrainingConfig,
    Trial,
)
from harness.core.errors import InputError
from harness.core.protocols import ModelConfig, RetryPolicy
from harness.options.fields import CommaList, parse_list
from harness.options.groups import (
    DataOptions,
    HeaderOptions,
    InferenceOptions,
    InputOptions,
    MapOptions,
    ModelOptions,
    PromptOptions,
    ReadOptions,
    RepeatOptions,
    RunQueryOptions,
    ScoringOptions,
    SubsetOptions,
    TrainOptions,
)
from harness.prompting.template import resolve_template_names
from harness.tasks.gold import parse_number_cell

_MAX_COPIES = 20
_BALANCED = "balanced"
_DEFAULT_ESCALATION_FRACTION = 0.25


def expand_grid(options: InputOptions) -> list[Trial]:
    """Return one trial for each combination of the axes' values. The first axis varies slowest."""
    combinations = product(  # in the order of Trial's fields
        _build_model_axis(options),
        build_prompt_specs(options),
        parse_context_levels(options),
        _get_seeds(options),
        _build_perturbation_axis(options),
        build_escalation_specs(options),
    )
    return list(starmap(Trial, combinations))


def parse_context_levels(options: InputOptions) -> list[str | None]:
    """Return the levels of --context, or [None] if it is not given."""
    return parse_list(options.context) or [None]


def _get_seeds(options: InputOptions) -> range:
    seed_count = options.seeds if isinstance(options, RepeatOptions) else 1
    return range(options.seed, options.seed + seed_count)


# Models


def _build_model_axis(options: InputOptions) -> list[ModelSpec] | list[RecipeSpec]:
    sources = parse_list(getattr(options, "model", None))
    if not sources:
        raise InputError("--model is empty. Name one, such as gpt-6-luna for `run` or tfidf for `train`.")
    if isinstance(options, TrainOptions):
        return _build_recipe_specs(sources, options)
    assert isinstance(options, ModelOptions)
    return _build_model_specs(sources, options)


def _build_model_specs(sources: list[Any], options: ModelOptions) -> list[ModelSpec]:
    if options.snapshot and len(sources) > 1:
        raise InputError(
            f"--snapshot selects one model's responses, but {len(sources)} models are given. Run that "
            "model on its own."
        )
    config = replace(
        build_model_config(options),
        decode="score" if options.calibrate else options.decode,
        engine_args=_parse_engine_args(options.engine_arg),
    )
    label_map = _parse_label_map(options)
    scheduler_options = get_scheduler_options(options)
    return [
        ModelSpec(source, config, options.replicas, options.snapshot, label_map, scheduler_options)
        for source in sources
    ]


def build_model_config(options: InferenceOptions) -> ModelConfig:
    # The integer 0 and the float 0.0 would give different cache keys.
    temperature = None if options.temperature is None else float(options.temperature)
    return ModelConfig(
        temperature=temperature,
        max_tokens=options.max_tokens,
        reasoning_effort=options.reasoning_effort,
        base_url=options.base_url,
        api_key_env=options.api_key_env,
        dtype=options.dtype,
        base_directory=options.base_directory,
    )


def _parse_engine_args(pairs: CommaList | Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the KEY=VALUE `pairs` as keywords. A value is parsed as JSON if possible, and else is text."""
    if isinstance(pairs, Mapping):
        return dict(pairs)
    engine_args = {}
    for pair in _parse_repeated_values(pairs):
        key, separator, text = pair.partition("=")
        if not (key and separator):
            raise InputError(
                f"--engine-arg is {pair!r}. Write it as KEY=VALUE, such as tensor_parallel_size=2."
            )
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            value = text
        engine_args[key.replace("-", "_")] = value
    return engine_args


def build_escalation_specs(options: InputOptions) -> list[EscalationSpec | None]:
    """Return one spec for each combination of --escalate and --share, or [None] without a cascade."""
    if not isinstance(options, ModelOptions):
        return [None]
    sources = parse_list(options.escalate)
    if not sources:
        if parse_list(options.share):
            raise InputError("--share applies only to a cascade. Name the second model with --escalate.")
        return [None]
    fractions = _parse_escalation_fractions(options)
    models = _build_model_specs(sources, options)
    return [EscalationSpec(model, fraction) for model in models for fraction in fractions]


def _parse_escalation_fractions(options: ModelOptions) -> list[float]:
    fractions = []
    for item in parse_list(options.share):
        fraction = parse_number_cell(str(item))
        if fraction is None or not 0 <= fraction <= 1:
            raise InputError(f"--share is {options.share!r}. Give a number from 0 to 1, such as 0.25.")
        fractions.append(fraction)
    return fractions or [_DEFAULT_ESCALATION_FRACTION]


def build_scheduler_config(options: InferenceOptions) -> SchedulerConfig:
    return SchedulerConfig(
        batch=options.batch,
        concurrency=options.concurrency,
        rpm=options.rpm,
        max_cost=options.max_cost,
        accept_failed=options.accept_failed,
        abandon_batches=options.abandon_batches,
        retry_policy=RetryPolicy.from_limits(options.max_retries, options.timeout, options.outage_timeout),
    )


def get_scheduler_options(options: InferenceOptions) -> tuple[str, ...]:
    """Return the names of the scheduler's options that differ from the command's defaults."""
    defaults = {option.name: option.default for option in fields(options)}
    return tuple(name for name in SCHEDULER_OPTIONS if getattr(options, name) != defaults[name])


# Prompts


def build_prompt_specs(options: InputOptions) -> list[PromptSpec]:
    """Return one spec for each combination of --prompt and --shots."""
    if not isinstance(options, PromptOptions):
        return [PromptSpec()]
    calibrate = isinstance(options, ModelOptions) and options.calibrate
    is_scored = calibrate or options.decode == "score"
    is_per_label = bool(options.shots_per_label)
    return [
        PromptSpec(template, shot_count, is_per_label, options.select, calibrate, is_scored)
        for template in resolve_template_names(options.prompt, options.base_directory)
        for shot_count in _parse_shot_counts(options)
    ]


def _parse_shot_counts(options: PromptOptions) -> list[int]:
    """Return the distinct numbers of few-shot examples, from --shots or --shots-per-label."""
    if options.shots_per_label:
        if options.shots is not None:
            raise InputError("Give --shots or --shots-per-label, not both.")
        return [options.shots_per_label]
    items = parse_list(options.shots)
    if not all(str(item).isdecimal() for item in items):
        raise InputError(f"--shots is {options.shots!r}. Give integers, such as 5 or 0,5.")
    return list(dict.fromkeys(map(int, items))) or [0]


# Training


def _build_recipe_specs(sources: list[Any], options: TrainOptions) -> list[RecipeSpec]:
    """Return one spec for each combination of `sources` and --train-size."""
    if options.learning_rate == 0:
        raise InputError(
            "--learning-rate is 0, so training would not change any weight. Give a number above 0, such as "
            "3e-5, or omit it for the default."
        )
    training_config = TrainingConfig(**_select_matching_fields(TrainingConfig, options))
    augmentations = _build_augmentation_specs(options)
    copies_by_label = _resolve_copy_counts(options, augmentations)
    row_filters = _parse_row_filters(options.train_where, "--train-where")
    train_sizes = _parse_train_sizes(options)
    return [
        RecipeSpec(
            model=str(source),
            training_config=training_config,
            augment=augmentations,
            embeddings=str(options.embeddings) if options.embeddings else None,
            freeze_encoder=options.frozen,
            train_size=train_size,
            copies_by_label=copies_by_label,
            row_filters=row_filters,
            checkpoint_interval=options.checkpoint_interval,
            base_directory=options.base_directory,
        )
        for source in sources
        for train_size in train_sizes
    ]


def _parse_train_sizes(options: TrainOptions) -> list[int | None]:
    """Return the row counts of --train-size, with None for "all"."""
    sizes = [str(size).lower() for size in parse_list(options.train_size)] or ["all"]
    if not all(size == "all" or (size.isdecimal() and int(size) > 1) for size in sizes):
        raise InputError(
            f"--train-size is {options.train_size!r}. Give integers from 2 up, or 'all', such as 32,128,all."
        )
    return [None if size == "all" else int(size) for size in sizes]


# Perturbation and augmentation


def _build_perturbation_axis(options: InputOptions) -> list[PerturbationSpec | None]:
    """Return None, which stands for the unperturbed split, followed by each perturbation."""
    if isinstance(options, RepeatOptions) and (options.perturb or parse_list(options.perturbation)):
        return [None, *_parse_perturbations(options.perturbation, "--perturbation", options)]
    return [None]


def _build_augmentation_specs(options: TrainOptions) -> tuple[PerturbationSpec, ...]:
    if not (options.augment or options.copies):
        return ()
    names = options.augment if isinstance(options.augment, Sequence) else ()
    return _parse_perturbations(names, "--augment", options)


def _parse_perturbations(names: object, flag: str, options: RepeatOptions) -> tuple[PerturbationSpec, ...]:
    """Return the specs in the order of PERTURBATION_KINDS, so that the order of `names` changes no key."""
    kinds = [str(name).lower() for name in parse_list(names)] or [TYPOS]
    for kind in kinds:
        if kind not in PERTURBATION_KINDS:
            raise InputError(f"{flag} has {kind!r}. Choose from: {', '.join(PERTURBATION_KINDS)}.")
    return tuple(
        PerturbationSpec(options.noise, options.synonyms, kind)
        for kind in PERTURBATION_KINDS
        if kind in kinds
    )


def _resolve_copy_counts(options: TrainOptions, augmentations: Sequence[PerturbationSpec]) -> CopyCounts:
    """Return the number of augmented copies of a row, by its label.

    If the result is empty, typos balance the classes, and any other perturbation copies the rows that it
    changes.
    """
    has_typos = any(augmentation.kind == TYPOS for augmentation in augmentations)
    is_balanced = [str(item).lower() for item in parse_list(options.copies)] == [_BALANCED]
    if is_balanced:
        if not has_typos:
            raise InputError(
                f"--copies {_BALANCED} applies only to {TYPOS}. Add that to --augment, or give a number."
            )
        return ()
    if counts := _parse_copy_counts(options.copies):
        return counts
    # By default every row is copied. With typos in the minority classes only, a model would learn that a
    # typo predicts those classes.
    return ((LABEL_WILDCARD, 1),) if has_typos else ()


def _parse_copy_counts(copies: object) -> CopyCounts:
    """Return the LABEL=N pairs of --copies. A bare N is returned under LABEL_WILDCARD."""
    if isinstance(copies, Mapping):
        copies = [f"{label}={count}" for label, count in copies.items()]
    counts: dict[str, int] = {}
    for item in parse_list(copies):
        label, separator, count = (part.strip() for part in str(item).rpartition("="))
        label = label if separator else LABEL_WILDCARD
        is_valid_count = count.isdecimal() and len(count) < 3 and int(count) <= _MAX_COPIES
        mixes_wildcard_and_labels = bool(counts) and LABEL_WILDCARD in (label, *counts)
        if not is_valid_count or mixes_wildcard_and_labels or label in counts:
            raise InputError(
                f"--copies has {item!r}. Give a number up to {_MAX_COPIES} for every row, "
                f"LABEL=N once for each label, such as hate=2,neither=1, or {_BALANCED}."
            )
        counts[label] = int(count)
    if counts and not any(counts.values()):
        raise InputError(
            "--copies is 0 for every label. To train without augmentation, omit --copies and --augment."
        )
    return tuple(counts.items())


# Data and scoring


def build_data_spec(options: DataOptions) -> DataSpec:
    return replace(DataSpec(**_select_matching_fields(DataSpec, options)), header=parse_header(options))


def parse_header(options: HeaderOptions) -> tuple[str, ...]:
    """Return the names of --header. Unlike `parse_list`, keep blanks and duplicates, for unused columns."""
    names = options.header.split(",") if isinstance(options.header, str) else options.header
    return tuple(name.strip() for name in names)


def build_sample_spec(options: SubsetOptions) -> SampleSpec:
    return SampleSpec(tuple(parse_list(options.task)), options.split, options.limit)


def build_scoring_spec(options: ScoringOptions) -> ScoringSpec:
    return ScoringSpec(options.invalid, _parse_metric(str(options.metric)))


def _parse_metric(text: str) -> Metric:
    name, separator, label = text.partition(":")
    name = name.strip().lower().replace("-", "_").replace("exact_match", "accuracy")
    if name == "f1" and label.strip():
        return Metric(name, label.strip())
    if name not in METRIC_NAMES or separator:
        raise InputError(f"--metric is {text!r}. Choose from: {', '.join(METRIC_NAMES)}, f1:LABEL.")
    return Metric(name)


# Run queries


def build_run_query(options: ReadOptions) -> RunQuery:
    """Return `build_sliced_run_query`'s query, with the settings for external prediction files."""
    query = build_sliced_run_query(options)
    if _is_prediction_header(query.data, options.prediction_column):
        query = replace(query, data=replace(query.data, header=()), prediction_header=query.data.header)
    return replace(
        query,
        reparse=options.reparse,
        prediction_column=options.prediction_column,
        label_map=_parse_label_map(options),
    )


def _is_prediction_header(data_spec: DataSpec, prediction_column: str | None) -> bool:
    """Return whether --header names a prediction column, and lacks the data's text or label column."""
    names = {name.casefold() for name in data_spec.header}
    data_columns = {
        (data_spec.text_column or "text").casefold(),
        (data_spec.label_column or "label").casefold(),
    }
    return (prediction_column or "prediction").casefold() in names and not data_columns <= names


def build_sliced_run_query(options: ReadOptions | RepeatOptions) -> RunQuery:
    """Return `build_base_run_query`'s query, with --where and --by."""
    return replace(
        build_base_run_query(options),
        row_filters=_parse_row_filters(options.where, "--where"),
        slice_columns=tuple(parse_list(options.by)),
    )


def build_base_run_query(options: ReadOptions | RepeatOptions | RunQueryOptions) -> RunQuery:
    """Return a query with the runs directory, the data, the samples and the display names."""
    return RunQuery(
        Path(options.runs_dir),
        build_data_spec(options),
        build_sample_spec(options),
        display_names=_parse_display_names(options),
    )


def _parse_label_map(options: MapOptions) -> StringPairs:
    return _parse_pairs(options.map, "--map", "FROM=TO once for each label, such as hate=Abusive")


def _parse_display_names(options: ScoringOptions) -> StringPairs:
    """Return the pairs of --names, each under the model's resolved name and under the name as given."""
    pairs = _parse_pairs(options.names, "--names", "MODEL=NAME once for each model, such as gpt-4o=GPT-4o")
    if not pairs:
        return ()
    from harness.inference.model_registry import resolve_model_name

    resolved_pairs = [(resolve_model_name(model, None)[1], display_name) for model, display_name in pairs]
    return (*resolved_pairs, *pairs)


def _parse_row_filters(conditions: CommaList, flag: str) -> tuple[RowFilter, ...]:
    row_filters = []
    for condition in _parse_repeated_values(conditions):
        column, separator, pattern = str(condition).partition("=")
        if not (column.strip() and separator):
            raise InputError(f"{flag} is {condition!r}. Write it as COLUMN=PATTERN, such as 'script=ge*'.")
        row_filters.append(RowFilter(column.strip(), pattern))
    return tuple(row_filters)


# Parsing that several options share


def _parse_pairs(pairs: CommaList | Mapping[str, str], flag: str, syntax_hint: str) -> StringPairs:
    """Return the KEY=VALUE items of `pairs`. Raise InputError if a key has two different values."""
    if isinstance(pairs, Mapping):
        return tuple((str(key), str(value)) for key, value in pairs.items())
    values: dict[str, str] = {}
    for pair in parse_list(pairs):
        key, _, value = (part.strip() for part in str(pair).partition("="))
        if not (key and value) or values.setdefault(key, value) != value:
            raise InputError(f"{flag} has {pair!r}. Write {syntax_hint}.")
    return tuple(values.items())


def _parse_repeated_values(values: CommaList | None) -> list[str]:
    """Return the values of a repeatable flag, in which a comma is not a separator."""
    return [values] if isinstance(values, str) else parse_list(values)


def _select_matching_fields(spec_class: type, options: object) -> dict[str, Any]:
    """Return the value of each option that has the name of one of `spec_class`'s fields."""
    return {field.name: getattr(options, field.name) for field in fields(spec_class)}
