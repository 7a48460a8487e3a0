"""The tables of a leaderboard, of its slices, and of published results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from harness.commands.leaderboard.published import (
    PUBLISHED_CITATIONS,
    PUBLISHED_CORRECTION_NOTE,
    PublishedResult,
    select_top_published_results,
)
from harness.core.config import Metric, ScoringSpec
from harness.data.split import format_context_name
from harness.evaluation.ranking import Leaderboard, LeaderboardEntry, build_leaderboard_sort_key
from harness.evaluation.scores import format_score_signature
from harness.rendering.score_cells import (
    EMPTY_SLICE_NAME,
    OVERLAP_UNCHECKED_NOTE,
    TIED_WITH_BEST_NOTE,
    build_absent_label_notes,
    build_caveat_notes,
    build_metric_notes,
    build_ranked_score_cell,
    format_metric_title,
    get_caveat_mark,
    get_primary_metric,
    list_score_columns,
)
from harness.rendering.system_names import (
    format_full_system_names,
    format_short_system_names,
    format_shot_count,
)
from harness.rendering.table import (
    MISSING_VALUE,
    Cell,
    Note,
    Table,
    TableRow,
    build_cost_cell,
    build_count_cell,
    build_percent_cell,
    build_rate_cell,
)
from harness.rendering.top_n import build_top_n_notes, format_top_n_title, select_top_entries

HIGH_INVALID_RATE = 0.05
_MAX_SLICE_COLUMNS = 6  # with more slices than this, and more than systems, the table is transposed
_SCORE_DEFINITION = "Score: the mean over the tasks."


def build_leaderboard_table(
    leaderboard: Leaderboard, scoring: ScoringSpec, *, include_cost: bool, top_n: int | None = None
) -> Table:
    """Return a table with a row for each of the best `top_n` entries, in a section for each method."""
    split = leaderboard.split
    score_columns = list_score_columns(leaderboard.tasks)
    primary_metric = get_primary_metric(entry.scores for entry in leaderboard.entries)
    names = dict(zip(leaderboard.entries, format_short_system_names(leaderboard.run_groups), strict=True))
    top_leaderboard = Leaderboard(select_top_entries(leaderboard, top_n))

    header = ["Model", "Shots", "Context", *(task or "Score" for task in score_columns)]
    header += ["Prompts", "Runs", "Seed SD", "Invalid"]
    if include_cost:
        header.append("Cost per 1,000")
    rows: list[TableRow] = []
    for entry in top_leaderboard.entries:
        system = entry.scores.run_group.system
        template_count = len(entry.scores.run_group.by_template)
        row: TableRow = [
            names[entry],
            format_shot_count(system),
            format_context_name(system.context),
            *(_build_entry_score_cell(leaderboard, entry, task, primary_metric) for task in score_columns),
            build_count_cell(template_count) if template_count > 1 else "",
            _build_run_count_cell(entry),
            _build_seed_sd_cell(entry),
            _build_invalid_rate_cell(entry),
        ]
        if include_cost:
            row.append(_build_entry_cost_cell(entry))
        rows.append(row)

    shown_count, total_count = len(rows), len(leaderboard.entries)
    notes = [
        *_build_leaderboard_notes(top_leaderboard, primary_metric),
        *build_top_n_notes(shown_count, total_count),
        Note(hint=format_score_signature(leaderboard.run_groups, scoring).replace("|", " ")),
    ]
    title = format_top_n_title(f"Leaderboard: {split}, {len(split):,} samples", shown_count, total_count)
    table = Table(
        title,
        header,
        rows,
        notes,
        _build_section_headings([run_group.system.method for run_group in top_leaderboard.run_groups]),
        latex_label=f"{split} best {scoring.metric}"
        if shown_count < total_count
        else f"{split} {scoring.metric}",
        glossary=_format_glossary(top_leaderboard, score_columns),
    )
    return table.drop_empty_columns("Shots", "Prompts", "Seed SD")


def _format_glossary(leaderboard: Leaderboard, score_columns: Sequence[str | None]) -> str:
    run_count_cells = [_build_run_count_cell(entry) for entry in leaderboard.entries]
    seed_sd_cells = [_build_seed_sd_cell(entry) for entry in leaderboard.entries]
    definitions = [_SCORE_DEFINITION] if None in score_columns else []
    definitions.append("Runs: the number of runs that are averaged.")
    if any(seed_sd_cells):
        definitions.append("Seed SD: the standard deviation between runs.")
    definitions.append("Invalid: the fraction of responses that contain no valid label.")
    if any("/" in str(cell) for cell in [*seed_sd_cells, *run_count_cells]):
        definitions.append(
            "Slashes separate the tasks: 2/1/1 is two runs of the first task, and one of each of the others."
        )
    return " ".join(definitions)


def _build_leaderboard_notes(leaderboard: Leaderboard, primary_metric: Metric) -> list[Note | str]:
    notes: list[Note | str] = [
        f"{format_metric_title(primary_metric)}, averaged over runs, with a 95% CI that includes the "
        "variance between samples and between runs. Bold: the best. Italic: the best of its group. "
        f"{TIED_WITH_BEST_NOTE}"
    ]
    if any(_build_invalid_rate_cell(entry).footnote_marks for entry in leaderboard.entries):
        notes.append(
            f"‡ {HIGH_INVALID_RATE:.0%} or more of a task's responses were invalid, which lowers the score."
        )
    notes += build_metric_notes([entry.scores for entry in leaderboard.entries])
    if primary_metric.name == "macro_f1":
        notes += build_absent_label_notes(leaderboard.split, leaderboard.tasks)
    notes += build_caveat_notes(leaderboard.run_groups)
    if any(run_group.is_overlap_unchecked for run_group in leaderboard.run_groups):
        notes.append(OVERLAP_UNCHECKED_NOTE)
    return notes


def _build_section_headings(row_methods: Sequence[str]) -> dict[int, str]:
    """Return each method's heading, by the index of its first row."""
    return {row_methods.index(method): method.capitalize() for method in row_methods}


def _build_entry_score_cell(
    leaderboard: Leaderboard, entry: LeaderboardEntry, task: str | None, primary_metric: Metric
) -> Cell:
    """Return the entry's score with its rank marks, in italics if it is the best of its method."""
    rank_result = entry.rank_results.get(task)
    if rank_result is None:
        return Cell(MISSING_VALUE)
    method = entry.scores.run_group.system.method
    best_method_rank = min(
        other_entry.rank_results[task].rank
        for other_entry in leaderboard.entries
        if task in other_entry.rank_results and other_entry.scores.run_group.system.method == method
    )
    cell = build_ranked_score_cell(entry, task, primary_metric)
    return replace(cell, is_italic=rank_result.rank == best_method_rank)


def _build_run_count_cell(entry: LeaderboardEntry) -> Cell:
    """Return the number of runs, or each task's if they differ."""
    run_counts = [scores.repeat_count for scores in entry.scores.tasks.values()]
    shown_counts = run_counts if len(set(run_counts)) > 1 else run_counts[:1]
    marks = get_caveat_mark(entry.scores.run_group)
    return Cell("/".join(map(str, shown_counts)), value=max(run_counts, default=0), footnote_marks=marks)


def _build_seed_sd_cell(entry: LeaderboardEntry) -> Cell | str:
    """Return each task's standard deviation between seeds, or an empty string if no task has one."""
    task_sds = [scores.seed_sd for scores in entry.scores.tasks.values()]
    known_sds = [sd for sd in task_sds if sd is not None]
    if not known_sds:
        return ""
    text = "/".join(MISSING_VALUE if sd is None else f"{100 * sd:.1f}" for sd in task_sds)
    return Cell(text, value=max(known_sds))


def _build_invalid_rate_cell(entry: LeaderboardEntry) -> Cell:
    """Return the mean invalid rate over tasks, marked ‡ if any task reaches `HIGH_INVALID_RATE`."""
    rates = [scores.invalid_rate for scores in entry.scores.tasks.values()] or [0.0]
    marks = "‡" if max(rates) >= HIGH_INVALID_RATE else ""
    return replace(build_rate_cell(fmean(rates)), footnote_marks=marks)


def _build_entry_cost_cell(entry: LeaderboardEntry) -> Cell:
    # A custom model is not `is_paid` but can report a cost, alone or as either model of a cascade.
    if entry.scores.run_group.system.is_paid or entry.cost_per_1000:
        return build_cost_cell(entry.cost_per_1000)
    return Cell(MISSING_VALUE)


def build_leaderboard_slice_tables(leaderboard: Leaderboard, top_n: int | None = None) -> Iterator[Table]:
    """Yield a table of the best `top_n` systems' scores by slice, for each slice column and task."""
    top_entries = select_top_entries(leaderboard, top_n)
    names = dict(zip(leaderboard.entries, format_full_system_names(leaderboard.run_groups), strict=True))
    for column in leaderboard.entries[0].slices:
        for task in leaderboard.tasks:
            task_entries = [entry for entry in leaderboard.entries if task in entry.scores.tasks]
            shown_names = {entry: names[entry] for entry in task_entries if entry in top_entries}
            if not shown_names:
                continue
            subject = f"{leaderboard.split}: {task}, by {column}"
            title = format_top_n_title(subject, len(shown_names), len(task_entries))
            table = _build_slice_table(title, column, task, shown_names)
            notes = [*table.notes, *build_top_n_notes(len(shown_names), len(task_entries))]
            yield replace(table, notes=notes, latex_label=subject)


def _build_slice_table(title: str, column: str, task: str, names: Mapping[LeaderboardEntry, str]) -> Table:
    system_slices = [_select_task_slices(entry.slices[column], task) for entry in names]
    sample_counts = {
        value: entry.scores.tasks[task].sample_count for value, entry in system_slices[0].items()
    }
    slice_scores = [entry.scores for slices in system_slices for entry in slices.values()]
    primary_metric = get_primary_metric(slice_scores, task)
    marked_names = [name + get_caveat_mark(entry.scores.run_group) for entry, name in names.items()]

    rows: list[TableRow] = []
    if len(sample_counts) > max(_MAX_SLICE_COLUMNS, len(names)):
        header = [column, "Samples", *marked_names]
        for value, sample_count in sample_counts.items():
            cells = [build_ranked_score_cell(slices[value], task, primary_metric) for slices in system_slices]
            rows.append([value or EMPTY_SLICE_NAME, build_count_cell(sample_count), *cells])
    else:
        header = ["System"]
        header += [f"{value or EMPTY_SLICE_NAME} ({count:,})" for value, count in sample_counts.items()]
        for name, slices in zip(marked_names, system_slices, strict=True):
            cells = [build_ranked_score_cell(entry, task, primary_metric) for entry in slices.values()]
            rows.append([name, *cells])

    notes = [
        f"{format_metric_title(primary_metric)} with its 95% confidence interval. Bold: the slice's best. "
        f"{TIED_WITH_BEST_NOTE}",
        *build_metric_notes(slice_scores, task),
        *build_caveat_notes([entry.scores.run_group for entry in names]),
    ]
    return Table(title, header, rows, notes)


def _select_task_slices(slices: Mapping[str, LeaderboardEntry], task: str) -> dict[str, LeaderboardEntry]:
    return {value: entry for value, entry in slices.items() if task in entry.scores.tasks}


def build_published_table(study: Sequence[PublishedResult], top_n: int | None = None) -> Table:
    """Return a table of the best `top_n` results of one benchmark, sorted like a leaderboard."""

    def get_sort_key(result: PublishedResult) -> tuple[int, bool, float]:
        task_scores = [macro_f1 for task, macro_f1 in result.macro_f1.items() if task]
        return build_leaderboard_sort_key(result.method, None in result.macro_f1, task_scores)

    results = sorted(select_top_published_results(study, top_n), key=get_sort_key)
    most_complete_result = max(results, key=lambda result: len(result.macro_f1))
    score_columns = list_score_columns(task for task in most_complete_result.macro_f1 if task)
    rows: list[TableRow] = []
    for result in results:
        row: TableRow = [result.model, result.context]
        for task in score_columns:
            marks = "§" if (task or "score") in result.corrected_columns else ""
            row.append(replace(build_percent_cell(result.macro_f1.get(task)), footnote_marks=marks))
        rows.append(row)

    benchmark = results[0].benchmark
    notes = [
        f"Source: {PUBLISHED_CITATIONS[benchmark]}. Scores are on the full test split, as published, and "
        "are not ranked."
    ]
    if any(result.corrected_columns for result in results):
        notes.append(f"§ {PUBLISHED_CORRECTION_NOTE}")
    return Table(
        format_top_n_title(f"Published macro-F1 on {benchmark}", len(results), len(study)),
        ["Model", "Context", *(task or "Score" for task in score_columns)],
        rows,
        notes,
        _build_section_headings([result.method for result in results]),
        latex_label=f"published {benchmark}",
        glossary=_SCORE_DEFINITION if None in score_columns else "",
    )
