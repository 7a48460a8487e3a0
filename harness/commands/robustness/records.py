"""JSON records of the effects of perturbations."""

from harness.commands.compare.records import build_task_comparison_record
from harness.commands.robustness.analysis import PerturbationResult, RobustnessAnalysis
from harness.core.protocols import JsonDict


def add_perturbation_records(record: JsonDict, analysis: RobustnessAnalysis) -> None:
    """Add `perturbations`, keyed by name, to each task in `record`, the record of the clean run group."""
    for result in analysis.perturbation_results:
        for task in result.comparison.tasks:
            perturbations = record["tasks"][task].setdefault("perturbations", {})
            perturbations[result.name] = build_perturbation_record(result, task)


def build_perturbation_record(result: PerturbationResult, task: str) -> JsonDict:
    """Return the record of one perturbation's effect on `task`, in which `p` is Holm-corrected."""
    record = build_task_comparison_record(task, result.comparison.tasks[task])
    record |= {"p": result.adjusted_p_values[task], "p_uncorrected": record["p"]}
    return {"perturbation": result.name, "changed": result.changed_fraction, **record}
