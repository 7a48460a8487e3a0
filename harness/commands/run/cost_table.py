"""The table of estimated requests, tokens and cost that `--dry-run` shows."""

from collections.abc import Sequence

from harness.core.answer_formats import LABEL_TOKENS
from harness.inference.cost_estimate import CostEstimate, sum_cost_estimates
from harness.inference.pricing import TYPICAL_REASONING_TOKENS
from harness.rendering.table import Table, TableRow, build_cost_cell, build_count_cell

_METHOD_NOTE = (
    "Tokens are estimated: one per four ASCII characters, two per Ge'ez character, one per accented or "
    f"Cyrillic letter, and {LABEL_TOKENS} per response ({TYPICAL_REASONING_TOKENS} for a reasoning model). "
    "OpenAI's and Anthropic's prompt caching is counted, except in batches."
)


def build_cost_estimate_table(estimates: Sequence[CostEstimate], notes: Sequence[str]) -> Table:
    """Return a table with a row per model, and a row of totals if there are several models."""
    if submitted_count := sum(estimate.in_open_batches for estimate in estimates):
        batch_note = (
            f"Open batches hold {submitted_count:,} requests, which are excluded from the requests to send "
            "and from the cost. They are sent again only if their batch fails or is abandoned."
        )
        notes = [batch_note, *notes]
    if len(estimates) > 1:
        estimates = [*estimates, sum_cost_estimates("total", estimates)]
    header = ["Model", "Requests", "Cached", "To send", "Input tokens", "Output tokens", "Cost"]
    rows = [_build_row(estimate) for estimate in estimates]
    return Table("Dry run: nothing was sent", header, rows, [_METHOD_NOTE, *notes])


def _build_row(estimate: CostEstimate) -> TableRow:
    request_counts = (estimate.requests, estimate.cached, estimate.to_send)
    token_counts = (estimate.input_tokens, estimate.output_tokens)
    count_cells = [build_count_cell(count) for count in request_counts + token_counts]
    return [estimate.model, *count_cells, build_cost_cell(estimate.cost)]
