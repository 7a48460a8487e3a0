"""`harness caption`: writes the user's table with a description of each row's video or image."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.commands.caption.caption_model import TYPICAL_DESCRIPTION_TOKENS, CaptionModel
from harness.commands.caption.captioner import Captioner, CaptionStage
from harness.commands.caption.frames import FrameSampling
from harness.commands.caption.media import CaptionFailure
from harness.commands.caption.media_table import NO_FILE, Descriptions, MediaTable
from harness.commands.caption.options import CaptionOptions
from harness.commands.caption.templates import load_draft_template, load_refinement_template
from harness.commands.output_file import build_row_results, resolve_output_path
from harness.commands.overwrite_policy import OverwritePolicy
from harness.commands.run.command import build_dry_run_results
from harness.core.capabilities import format_setting_flag
from harness.core.config import ModelSpec
from harness.core.console import log_info, warn_once
from harness.core.errors import InputError, RunAbortedError, quote_values
from harness.core.paths import resolve_path
from harness.core.serialization import to_json
from harness.evaluation.session import Session
from harness.evaluation.unsupported_settings import drop_settings, reject_unsupported_settings
from harness.inference.dispatcher import connect_providers
from harness.inference.model_registry import (
    get_capabilities,
    get_model_name,
    require_isolated_api_keys,
    resolve_second_model_server,
)
from harness.inference.request_queue import RequestQueue
from harness.options.fields import parse_list
from harness.options.sweep import build_model_config, build_scheduler_config, get_scheduler_options
from harness.rendering.results import Results

_DEFAULT_CONCURRENCY = 128  # each request in flight holds its frames in memory
_MAX_LISTED_FILES_PER_CAUSE = 20
_COST_ESTIMATE_NOTE = (
    f"The estimate assumes {TYPICAL_DESCRIPTION_TOKENS} tokens per description, and counts a frame's tokens "
    "from its size."
)


def execute_caption(options: CaptionOptions) -> Results:
    if options.dry_run:
        return build_dry_run_results(preview_caption_requests(options), options.batch, [_COST_ESTIMATE_NOTE])
    with _open_caption_job(options, dry_run=False) as job:
        job.send_requests()
        return job.build_results()


def preview_caption_requests(options: CaptionOptions) -> list[RequestQueue]:
    """Return the request queues of both stages, without sending any request."""
    with _open_caption_job(options, dry_run=True) as job:
        return job.build_all_queues()


@contextmanager
def _open_caption_job(options: CaptionOptions, *, dry_run: bool) -> Iterator[_CaptionJob]:
    """Yield a job whose inputs are validated and whose frames are extracted."""
    concurrency = options.concurrency or _DEFAULT_CONCURRENCY
    scheduler_config = replace(build_scheduler_config(options), concurrency=concurrency)
    with (
        Session(Path(options.runs_dir), scheduler_config, dry_run=dry_run) as session,
        TemporaryDirectory(prefix="harness-frames-") as frame_directory,
    ):
        job = _CaptionJob(options, session, Path(frame_directory))
        job.prepare_inputs(requires_api_keys=not dry_run)
        yield job


class _CaptionJob:
    """One invocation of `caption`, from the input table to the output file."""

    def __init__(self, options: CaptionOptions, session: Session, frame_directory: Path) -> None:
        self._session = session
        self._table = MediaTable(options)
        self._completeness = self._table.completeness
        self._output_path = resolve_output_path(options, "captioned")
        self._overwrite_policy = OverwritePolicy(options)
        self._captioner = _build_captioner(options, session, frame_directory)

    def prepare_inputs(self, *, requires_api_keys: bool) -> None:
        """Validate the output path, the API keys and the media files, with the fastest checks first."""
        captioner, table = self._captioner, self._table
        self._check_output_file()
        captioner.locate_media(table.caption_inputs, table.media_directory)
        if requires_api_keys:
            connect_providers(self.build_all_queues(), self._session.scheduler_config)
        captioner.extract_frames()
        failure_by_path = {
            path: media
            for path, media in captioner.media_by_path.items()
            if isinstance(media, CaptionFailure)
        }
        if not captioner.media_files:
            path, failure = next(iter(failure_by_path.items()))
            raise InputError(
                f"No file in the column can be read, such as {quote_values([path])}: {failure.detail}. Set "
                "--media-column to a column of local video or image paths, relative to the table's directory."
            )
        _log_failures(failure_by_path)
        self._completeness.unanswered_count = sum(
            row_count
            for caption_input, row_count in table.caption_inputs.items()
            if caption_input.media_path in failure_by_path
        )
        self._check_output_file()

    def _check_output_file(self) -> None:
        if self._output_path:
            self._overwrite_policy.check_answers(self._output_path, self._table.header, self._completeness)

    def build_all_queues(self) -> list[RequestQueue]:
        return [
            *self._captioner.build_draft_queues(),
            *self._captioner.build_refinement_queues(use_placeholder_drafts=True),
        ]

    def send_requests(self) -> None:
        """Send the uncached draft requests and, unless that stage was aborted, the refinement requests."""
        self._send_uncached_requests(self._captioner.build_draft_queues)
        if self._captioner.are_frames_ignored:
            log_info(
                "The server reported too few input tokens to include the frames. If its model does not "
                "accept images, these descriptions are hallucinated. Compare some with their files."
            )
        if not self._session.problems:
            self._send_uncached_requests(self._captioner.build_refinement_queues)

    def _send_uncached_requests(self, build_queues: Callable[[], list[RequestQueue]]) -> None:
        with self._session.lock_requests(build_queues) as queues:
            self._session.send_requests(queues)

    def build_results(self) -> Results:
        """Write the output file, if there is one, and return the results with the cost and any errors."""
        try:
            results = self._write_output()
        except RunAbortedError as error:
            results = Results([], problems=[str(error)])
        return replace(
            results,
            problems=[*self._session.problems, *results.problems],
            spent=self._session.spent,
        )

    def _write_output(self) -> Results:
        """Return a summary of the written file, or the rows themselves if there is no output path."""
        captioner, table = self._captioner, self._table
        inputs = table.caption_inputs
        drafts = {caption_input: captioner.get_draft(caption_input) for caption_input in inputs}
        if self._session.problems and all(isinstance(draft, CaptionFailure) for draft in drafts.values()):
            return Results([])
        descriptions = {caption_input: captioner.get_description(caption_input) for caption_input in inputs}
        row_count_by_cause = self._report_failures(descriptions)
        rows = table.iter_output_rows(descriptions, drafts)
        if self._output_path is None:
            return build_row_results("Descriptions", table.header, list(rows))
        self._overwrite_policy.write_answers(self._output_path, table.header, rows, self._completeness)
        return _build_summary(self._output_path, table, row_count_by_cause)

    def _report_failures(self, descriptions: Descriptions) -> Counter[str]:
        """Log the invalid responses, and return the number of rows without a description, by cause.

        Missing and unreadable files are not logged, since `prepare_inputs` has listed them.
        """
        row_count_by_cause: Counter[str] = Counter()
        invalid_responses = {}
        for caption_input, description in descriptions.items():
            if isinstance(description, CaptionFailure):
                row_count_by_cause[description.cause] += self._table.caption_inputs[caption_input]
                if description.cause not in ("failed", "missing", "unreadable"):
                    invalid_responses[caption_input.media_path] = description
        _log_failures(invalid_responses)
        self._completeness.unanswered_count += row_count_by_cause["failed"]
        return row_count_by_cause


def _build_captioner(options: CaptionOptions, session: Session, frame_directory: Path) -> Captioner:
    draft_spec, refinement_spec = _build_model_specs(options)
    template = load_draft_template(options.prompt and resolve_path(options.prompt, options.base_directory))
    draft_stage = CaptionStage(CaptionModel(draft_spec, session.cache, for_images=True), template)
    refinement_stage = None
    if refinement_spec:
        template = load_refinement_template(options.refine_prompt)
        refinement_model = CaptionModel(refinement_spec, session.cache, for_images=False)
        refinement_stage = CaptionStage(refinement_model, template)
    sampling = FrameSampling(options.frames, options.frame_size)
    return Captioner(draft_stage, refinement_stage, sampling, frame_directory)


def _build_model_specs(options: CaptionOptions) -> tuple[ModelSpec, ModelSpec | None]:
    """Return the specs of --model and of --refine, which is None if that option is not given."""
    draft_models, refinement_models = parse_list(options.model), parse_list(options.refine)
    if len(draft_models) != 1 or len(refinement_models) > 1:
        raise InputError("`harness caption` does not run a grid. Give --model and --refine one value each.")
    draft_spec = ModelSpec(
        draft_models[0], build_model_config(options), scheduler_options=get_scheduler_options(options)
    )
    if not refinement_models:
        if options.refine_prompt or options.title_column:
            raise InputError("--refine-prompt and --title-column apply to a second model. Add --refine.")
        return draft_spec, None
    refinement_spec = replace(draft_spec, source=refinement_models[0])
    refinement_spec = resolve_second_model_server(draft_spec, refinement_spec, "--refine")
    require_isolated_api_keys([draft_spec, refinement_spec])
    return _drop_unsupported_settings(draft_spec, refinement_spec)


def _drop_unsupported_settings(
    draft_spec: ModelSpec, refinement_spec: ModelSpec
) -> tuple[ModelSpec, ModelSpec]:
    """Return each spec without the settings that only the other supports. Raise if neither supports one."""
    draft_errors = get_capabilities(draft_spec, for_images=True).find_unsupported(
        get_model_name(draft_spec.source), draft_spec
    )
    refinement_errors = get_capabilities(refinement_spec).find_unsupported(
        get_model_name(refinement_spec.source), refinement_spec
    )
    reject_unsupported_settings([draft_errors, refinement_errors])
    for setting, error in (draft_errors | refinement_errors).items():
        warn_once(f"{format_setting_flag(setting)} was applied to one model only: {error.reason}.")
    return drop_settings(draft_spec, draft_errors), drop_settings(refinement_spec, refinement_errors)


def _log_failures(failure_by_path: Mapping[str, CaptionFailure]) -> None:
    messages_by_cause = defaultdict(list)
    for path, failure in failure_by_path.items():
        message = f"{path[:200]!r} has no description ({failure.cause}): {failure.detail}."
        messages_by_cause[failure.cause].append(message)
    for cause, messages in messages_by_cause.items():
        for message in messages[:_MAX_LISTED_FILES_PER_CAUSE]:
            log_info(message)
        if omitted_count := len(messages[_MAX_LISTED_FILES_PER_CAUSE:]):
            log_info(
                f"{omitted_count:,} more files have no description ({cause}). "
                "The output lists the cause for each row."
            )


def _build_summary(output_path: Path, table: MediaTable, row_count_by_cause: Counter[str]) -> Results:
    row_count, column = table.completeness.row_count, table.description_column
    if empty_cell_count := row_count - table.caption_inputs.total():
        row_count_by_cause = row_count_by_cause + Counter({NO_FILE.cause: empty_cell_count})
    described_count = row_count - row_count_by_cause.total()
    lines = [
        f"Wrote {row_count:,} rows to {output_path}, {described_count:,} with a description in {column!r}."
    ]
    if row_count_by_cause:
        counts = ", ".join(f"{cause} {count:,}" for cause, count in row_count_by_cause.items())
        lines.append(f"Rows without a description: {counts}.")
    lines.append(
        f"To use the descriptions in `harness ablate`, add description = {to_json(column).decode()} under "
        "[context] in the benchmark file, which `harness init` writes."
    )
    record = {
        "path": str(output_path),
        "rows": row_count,
        "column": column,
        "described": described_count,
        "causes": dict(row_count_by_cause),
    }
    return Results([record], paths=[output_path], text="\n".join(lines))
