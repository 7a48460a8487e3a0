"""The JSON records of `harness agreement`. Their keys are listed in docs/annotators.md."""

from collections.abc import Mapping, Sequence

from harness.commands.agreement.analysis import AgreementAnalysis, AltTestResult, QuestionAgreement
from harness.commands.agreement.annotator_test import AnnotatorComparison
from harness.commands.agreement.coefficients import PairwiseAgreement
from harness.core.protocols import JsonDict
from harness.rendering.system_names import format_run_names
from harness.storage.predictions import Predictions

RunNames = Mapping[Predictions, str]


def format_candidate_names(analysis: AgreementAnalysis) -> RunNames:
    """Return a distinct display name for each tested run."""
    runs = [candidate.run for candidate in analysis.annotation_set.candidates]
    return dict(zip(runs, format_run_names(runs), strict=True))


def build_agreement_records(analysis: AgreementAnalysis) -> list[JsonDict]:
    """Return a record for each question, with its slices nested inside it."""
    run_names = format_candidate_names(analysis)
    records = []
    for index, agreement in enumerate(analysis.questions):
        record = _build_question_record(analysis, agreement)
        record |= _build_statistics_record(agreement, run_names, analysis.epsilon)
        if analysis.slices:
            record["slices"] = {
                column: {
                    value: _build_statistics_record(questions[index], run_names, analysis.epsilon)
                    for value, questions in questions_by_value.items()
                }
                for column, questions_by_value in analysis.slices.items()
            }
        records.append(record)
    return records


def build_agreement_slice_records(analysis: AgreementAnalysis) -> list[JsonDict]:
    """Return a record for each slice and question, for flat formats such as CSV."""
    run_names = format_candidate_names(analysis)
    return [
        {"by": column, "slice": value}
        | _build_question_record(analysis, agreement)
        | _build_statistics_record(agreement, run_names, analysis.epsilon)
        for column, questions_by_value in analysis.slices.items()
        for value, questions in questions_by_value.items()
        for agreement in questions
    ]


def _build_question_record(analysis: AgreementAnalysis, agreement: QuestionAgreement) -> JsonDict:
    split = analysis.annotation_set.split
    return {
        "task": agreement.task,
        "label": agreement.question.label,
        "benchmark": split.benchmark.name,
        "split": split.name,
        "limit": split.limit,
        "where": " and ".join(split.slice_conditions) or None,
        "lacks_ties": analysis.annotation_set.excludes_ties,
    }


def _build_statistics_record(agreement: QuestionAgreement, run_names: RunNames, epsilon: float) -> JsonDict:
    interval = agreement.alpha_confidence_interval
    return {
        "n": agreement.row_count,
        "disputed": agreement.disputed_count,
        "agreement": agreement.observed_agreement,
        "alpha": agreement.krippendorff_alpha,
        "ci": list(interval) if interval else None,
        "fleiss": agreement.fleiss_kappa,
        "cohen": agreement.mean_cohen_kappa,
        "pairs": [
            {"annotators": list(names)} | _build_pair_record(pair)
            for names, pair in agreement.pairwise_agreements.items()
        ],
        "annotators": [
            {"annotator": annotator.name}
            | _build_pair_record(annotator.agreement_with_others)
            | {"alpha_without": annotator.leave_one_out_alpha}
            for annotator in agreement.annotators
        ],
        "systems": [
            _build_alt_test_record(
                result, run_names[result.run], agreement.question.annotator_columns, epsilon
            )
            for result in agreement.alt_test_results
        ],
    }


def _build_pair_record(pair: PairwiseAgreement) -> JsonDict:
    return {"n": pair.row_count, "agreement": pair.observed_agreement, "kappa": pair.cohen_kappa}


def _build_alt_test_record(
    result: AltTestResult, run_name: str, annotator_names: Sequence[str], epsilon: float
) -> JsonDict:
    statistics = result.statistics
    comparisons = statistics.comparisons if statistics else ()
    return {
        "system": run_name,
        "model": result.run.system.model.name,
        "path": str(result.run.display_path),
        "seed": result.run.seed,
        "n": result.row_count,
        "invalid": result.invalid_count,
        "epsilon": epsilon,
        "winning_rate": statistics.winning_rate if statistics else None,
        "advantage_probability": statistics.advantage_probability if statistics else None,
        "passes": statistics.is_passing if statistics else None,
        "constant_passes": result.majority_baseline_passes,
        "untested": result.skip_reason,
        "annotators": [_build_comparison_record(comparison, annotator_names) for comparison in comparisons],
    }


def _build_comparison_record(comparison: AnnotatorComparison, annotator_names: Sequence[str]) -> JsonDict:
    return {
        "annotator": annotator_names[comparison.annotator_index],
        "n": comparison.row_count,
        "annotator_wins": comparison.annotator_advantage_probability,
        "model_wins": comparison.model_advantage_probability,
        "p": comparison.p_value,
        "p_adjusted": comparison.adjusted_p_value,
        "beaten": comparison.is_significant,
    }
