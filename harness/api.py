"""The Python API, with one function per command. The CLI calls the same functions.

A function's keywords are the fields of its options class. To add a command, create a package under
`harness.commands` and register it here.
"""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from harness.commands.agreement.options import AgreementOptions
from harness.commands.audit.options import AuditOptions
from harness.commands.caption.options import CaptionOptions
from harness.commands.compare.options import CompareOptions
from harness.commands.dataset.options import DescribeOptions, InitOptions
from harness.commands.leaderboard.options import LeaderboardOptions
from harness.commands.predict.options import PredictOptions
from harness.commands.prevalence.options import EstimateOptions, SampleOptions
from harness.commands.prompt.options import ShowPromptOptions
from harness.commands.registry import COMMANDS, Command, execute_command
from harness.commands.report.options import ReportOptions
from harness.commands.run.options import AblateOptions, EnsembleOptions, RunOptions
from harness.commands.runs.options import RunsOptions
from harness.commands.score.options import ScoreOptions
from harness.commands.serve.options import ServeOptions
from harness.commands.study.options import StudyOptions
from harness.core.console import reset_warnings
from harness.core.errors import translate_memory_errors
from harness.options.fields import Options
from harness.options.groups import TrainOptions

if TYPE_CHECKING:
    from harness.rendering.results import Results


def _register_command[**Keywords](
    name: str,
    module: str,
    options_class: Callable[Keywords, Options],
    group: str,
    summary: str,
    cli_name: str | None = None,
) -> Callable[Keywords, Results]:
    """Add a command to COMMANDS and return its API function. `Command` documents the parameters."""

    def call_command(*args: Keywords.args, **kwargs: Keywords.kwargs) -> Results:
        options = options_class(*args, **kwargs)
        with reset_warnings(), translate_memory_errors():
            return execute_command(name, options)

    parameters = dict(inspect.signature(options_class).parameters)
    del parameters["base_directory"]  # Only a study sets it.
    signature = inspect.Signature([*parameters.values()], return_annotation="Results")
    call_command.__name__ = call_command.__qualname__ = name
    call_command.__doc__ = summary
    call_command.__dict__["__signature__"] = signature
    COMMANDS[name] = Command(cli_name or name, group, module, cast(type[Options], options_class), summary)
    return call_command


# `harness --help` lists the groups and their commands in the order of registration.
_PREPARE = "Prepare the data"
init = _register_command(
    "init", "dataset.init", InitOptions, _PREPARE, "Write a benchmark file for your own data."
)
describe = _register_command(
    "describe",
    "dataset.describe",
    DescribeOptions,
    _PREPARE,
    "Show a benchmark's splits, label distribution, slices, text lengths, duplicates and overlap.",
    cli_name="data",
)
caption = _register_command(
    "caption",
    "caption.command",
    CaptionOptions,
    _PREPARE,
    "Add a model's description of each row's video or image.",
)
agreement = _register_command(
    "agreement",
    "agreement.command",
    AgreementOptions,
    _PREPARE,
    "Measure inter-annotator agreement, and test whether a model could replace an annotator.",
)

_EVALUATE = "Evaluate models"
prompt = _register_command(
    "prompt",
    "prompt.command",
    ShowPromptOptions,
    _EVALUATE,
    "Print the exact messages for one sample, without sending a request.",
)
run = _register_command(
    "run",
    "run.command",
    RunOptions,
    _EVALUATE,
    "Evaluate models on a benchmark. Repeat the command to resume it.",
)
train = _register_command(
    "train", "run.command", TrainOptions, _EVALUATE, "Train a baseline, and evaluate it as a run."
)
ablate = _register_command(
    "ablate", "run.command", AblateOptions, _EVALUATE, "Measure the effect of each context level."
)
ensemble = _register_command(
    "ensemble",
    "run.ensemble",
    EnsembleOptions,
    _EVALUATE,
    "Average the probabilities of runs into a new run.",
)
runs = _register_command("runs", "runs.command", RunsOptions, _EVALUATE, "List or remove stored runs.")

_ANALYZE = "Analyse the results"
score = _register_command(
    "score", "score.command", ScoreOptions, _ANALYZE, "Score runs or prediction files in detail."
)
audit = _register_command(
    "audit", "audit.command", AuditOptions, _ANALYZE, "Break down the invalid responses by cause."
)
compare = _register_command(
    "compare",
    "compare.command",
    CompareOptions,
    _ANALYZE,
    "Test the difference between two runs or prediction files for significance.",
)

_PUBLISH = "Publish"
leaderboard = _register_command(
    "leaderboard", "leaderboard.command", LeaderboardOptions, _PUBLISH, "Rank runs and prediction files."
)
report = _register_command(
    "report", "report.command", ReportOptions, _PUBLISH, "Write the results as one self-contained HTML file."
)
study = _register_command(
    "study",
    "study.command",
    StudyOptions,
    _PUBLISH,
    "Execute a study file: its runs, tables, figures and report.",
)
serve = _register_command(
    "serve", "serve.command", ServeOptions, _PUBLISH, "Serve a local web page to try models on a text."
)

_LABEL = "Label a corpus"
predict = _register_command(
    "predict", "predict.command", PredictOptions, _LABEL, "Label new texts with a model or a trained run."
)
sample = _register_command(
    "sample",
    "prevalence.sample",
    SampleOptions,
    _LABEL,
    "Sample rows of a model-labelled corpus into an annotation sheet.",
)
estimate = _register_command(
    "estimate",
    "prevalence.estimate",
    EstimateOptions,
    _LABEL,
    "Estimate each label's prevalence in a corpus, from a model's labels and a sample of annotated rows.",
)

# A type checker reads only a literal `__all__`. Without one, it exports every public name.
if not TYPE_CHECKING:
    __all__ = [*COMMANDS]
