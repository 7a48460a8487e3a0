"""Warnings, log messages and progress bars, all written to stderr."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import rich.progress


_CONTROL_CHARACTER = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LOG_INTERVAL_SECONDS = 5.0
_BAR_REFRESH_INTERVAL_SECONDS = 0.1
_shown_warnings: ContextVar[set[str]] = ContextVar("shown_warnings")  # of the current command


def escape_control_characters(text: str) -> str:
    """Return `text` with backslash escapes for the control characters that a terminal would interpret."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


@contextmanager
def reset_warnings() -> Iterator[None]:
    """Start an empty set of shown warnings, which other threads do not share."""
    with _shown_warnings.set(set()):
        yield


def warn_once(text: str) -> None:
    """Show a warning about the inputs, at most once per command."""
    shown_warnings = _shown_warnings.get(set())
    if text not in shown_warnings:
        shown_warnings.add(text)
        log_info(text)


def log_info(text: str) -> None:
    """Log an event, such as a cost or a retry. Unlike a warning, it is shown every time."""
    with suppress(OSError):  # A closed terminal must not abort the requests in flight.
        print(escape_control_characters(text), file=sys.stderr, flush=True)


class ProgressBar:
    """A context manager that shows a progress bar on a terminal, and otherwise logs a periodic line."""

    def __init__(self, title: str, total: int) -> None:
        self.title = escape_control_characters(title)
        self.total = total
        self.completed_count = 0
        self._start_time = self._last_update_time = time.monotonic()
        self._wait_reason = ""
        self._bar: rich.progress.Progress | None = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn

            self._bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(20),
                TextColumn("{task.fields[status]}", markup=False),
                console=Console(stderr=True),
                transient=True,
            )
            self._task_id = self._bar.add_task(self.title, total=self.total, status="")
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.stop()

    def advance(self, count: int, detail: str = "", wait_reason: str = "") -> None:
        """Add `count` completed items, and update the display if its interval has elapsed.

        `detail` is shown only if this call updates the display. `wait_reason` is kept until the next update.
        """
        now = time.monotonic()
        self.completed_count += count
        self._wait_reason = wait_reason or self._wait_reason
        interval = _LOG_INTERVAL_SECONDS if self._bar is None else _BAR_REFRESH_INTERVAL_SECONDS
        if now - self._last_update_time < interval:
            return
        status = ", ".join(filter(None, [self._format_progress(now), detail, self._wait_reason]))
        self._last_update_time = now
        self._wait_reason = ""
        if self._bar is None:
            log_info(f"{self.title}: {status}")
        else:
            self._bar.update(
                self._task_id, completed=self.completed_count, status=escape_control_characters(status)
            )

    def _format_progress(self, now: float) -> str:
        rate = self.completed_count / (now - self._start_time)
        remaining_count = self.total - self.completed_count
        remaining_time = timedelta(seconds=round(remaining_count / rate)) if rate else "?"
        return f"{self.completed_count:,}/{self.total:,}, {rate:.1f}/s, {remaining_time} left"
