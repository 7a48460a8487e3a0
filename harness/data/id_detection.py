"""Detection of a table's `id` column, for a benchmark that declares no id column."""

from collections import Counter
from dataclasses import replace

from harness.core.benchmark import Benchmark
from harness.core.console import warn_once
from harness.core.data_table import DataTable, normalize_column_name
from harness.core.errors import quote_values
from harness.core.serialization import hash_json
from harness.data.split import Split

_ID_COLUMN = "id"


def find_undeclared_id_column(table: DataTable, benchmark: Benchmark) -> str | None:
    """Return the table's only column named `id`, unless `benchmark` has an id column or groups by it."""
    columns = benchmark.columns
    if columns.id or normalize_column_name(columns.group or "") == _ID_COLUMN:
        return None
    names = [name for name in table.header if normalize_column_name(name) == _ID_COLUMN]
    return names[0] if len(names) == 1 else None


def apply_detected_ids(split: Split, cells: list[str], table_name: str) -> Split:
    """Return `split`, whose ids are row numbers, with `cells` as its ids if each row has a unique one."""
    ids = [cell.strip() for cell in cells]
    if not any(ids):
        return split
    if problem := _describe_id_problem(ids):
        warn_once(f"{table_name}: the id column is ignored, because {problem}.")
        return replace(split, id_column_problem=problem)
    return replace(split, ids=ids, row_numbers=split.ids, key_source=f"id-{hash_json(ids)[:16]}")


def _describe_id_problem(ids: list[str]) -> str | None:
    if "" in ids:
        return f"data row {ids.index('') + 1} has no id"
    [(sample_id, row_count)] = Counter(ids).most_common(1)
    return f"{row_count:,} rows have the id {quote_values([sample_id])}" if row_count > 1 else None
