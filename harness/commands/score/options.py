"""The options of `harness score`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.options.fields import Section, declare_flag, declare_option
from harness.options.groups import OutputOptions, SourceOptions


@dataclass(frozen=True)
class ScoreOptions(OutputOptions, SourceOptions):
    examples = (
        "harness score runs/RUN --errors 5",
        "harness score runs/RUN --by topic --format csv",
        "harness score -p predictions.json -o metrics.json",
    )

    prediction_file: Sequence[str | Path] = declare_option(
        (),
        "the prediction files to score, as in TiALD's script",
        Section.EXTERNAL,
        nargs="+",
        aliases=["--prediction_file", "-p"],
        metavar="FILE",
    )
    output_file: str | Path | Sequence[str | Path] = declare_option(
        (),
        "write TiALD's metrics to these files, one per input",
        Section.OUTPUT,
        nargs="+",
        aliases=["--output_file", "-o"],
        metavar="FILE",
    )
    append_metrics: bool = declare_flag(
        "add TiALD's metrics to each JSON prediction file", Section.OUTPUT, aliases=["--append_metrics", "-a"]
    )
    errors: int | None = declare_option(
        None,
        "show N misclassified samples, the most confident first",
        Section.OUTPUT,
        type=int,
        minimum=1,
        metavar="N",
    )
    quiet: bool = declare_flag("do not print the scores", Section.OUTPUT, aliases=["-q"])
