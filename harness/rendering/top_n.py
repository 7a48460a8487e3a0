"""Selects the systems that `--top` displays. Ranks and significance tests still cover every system."""

from statistics import fmean

from harness.evaluation.ranking import Leaderboard, LeaderboardEntry


def select_top_entries(leaderboard: Leaderboard, top_n: int | None) -> list[LeaderboardEntry]:
    """Return the best `top_n` entries, or all for None, in the leaderboard's order.

    Entries without an overall score rank after all others, by the mean of their task scores.
    """

    def get_sort_key(entry: LeaderboardEntry) -> tuple[bool, float]:
        if overall := entry.scores.overall:
            return True, overall.value
        task_values = [scores.score.value for scores in entry.scores.tasks.values() if scores.score]
        return False, fmean(task_values or [0])

    top_entries = sorted(leaderboard.entries, key=get_sort_key, reverse=True)[:top_n]
    return [entry for entry in leaderboard.entries if entry in top_entries]


def format_top_n_title(title: str, shown_count: int, total_count: int) -> str:
    if shown_count < total_count:
        return f"{title}, the best {shown_count} of {total_count} systems"
    return title


def build_top_n_notes(shown_count: int, total_count: int) -> list[str]:
    return [f"Ranks and marks are among all {total_count} systems."] if shown_count < total_count else []
