"""Task kinds, which hold all logic that depends on a label's shape, and their registry."""

from collections.abc import Callable

from harness.core.benchmark import BENCHMARK_FILE_HINT, Benchmark
from harness.core.errors import InputError, UnregisteredKindError, quote_values
from harness.tasks.kind import TaskKind
from harness.tasks.multi import MultiLabel
from harness.tasks.single import SingleLabel

KINDS: dict[str, Callable[[Benchmark, str], TaskKind]] = {"single": SingleLabel, "multi": MultiLabel}


def create_task_kind(benchmark: Benchmark, task: str) -> TaskKind:
    """Return an instance of the class that `KINDS` registers for the `kind` of `task`."""
    kind_name = benchmark.tasks[task].kind
    if kind_name not in KINDS:
        raise UnregisteredKindError(
            f"The task {task!r} has the kind {kind_name!r}, which this process has not registered. The "
            f"registered kinds are {quote_values(KINDS)}. For a custom kind, assign its class to "
            f"harness.tasks.KINDS[{kind_name!r}] and call the command from that Python process."
        )
    return KINDS[kind_name](benchmark, task)


def has_registered_kinds(benchmark: Benchmark) -> bool:
    return all(task.kind in KINDS for task in benchmark.tasks.values())


def validate_tasks(benchmark: Benchmark, source: str) -> None:
    """Raise InputError, naming `source`, if a task's keys are invalid for its kind."""
    for task in benchmark.tasks:
        kind = create_task_kind(benchmark, task)
        try:
            kind.validate_task()
        except ValueError as error:
            raise InputError(f"{source}: tasks.{task}: {error}. {BENCHMARK_FILE_HINT}") from None
