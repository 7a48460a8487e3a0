"""The options of `harness caption`."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from harness.options.fields import Section, declare_option, declare_positional_option
from harness.options.groups import HeaderOptions, InferenceOptions, Model


@dataclass(frozen=True)
class _MediaOptions(HeaderOptions):
    model: Model = declare_positional_option(
        MISSING, "a vision-language model, named as for `harness run`", Section.MODEL, required=True
    )
    data: Any = declare_option(
        MISSING, "the table to add descriptions to", Section.DATA, required=True, metavar="FILE"
    )
    media_column: str = declare_option(
        MISSING,
        "the column of video or image paths, relative to the table's directory",
        Section.COLUMNS,
        required=True,
        metavar="NAME",
    )
    refine: Model | None = declare_option(
        None,
        "a second model, which rewrites each description and also receives the title",
        Section.MODEL,
        metavar="MODEL",
    )
    title_column: str | None = declare_option(
        None,
        "the title column, for --refine (default: 'title' or 'video_title')",
        Section.COLUMNS,
        metavar="NAME",
    )
    column: str = declare_option(
        "description", "the name of the column to add", Section.OUTPUT, metavar="NAME"
    )
    output: str | Path | None = declare_option(
        None,
        "the file to write (default: the input's path with the suffix -captioned)",
        Section.OUTPUT,
        metavar="FILE",
    )
    limit: int | None = declare_option(
        None, "use only the first N rows", Section.DATA, type=int, minimum=1, metavar="N"
    )
    frames: int = declare_option(
        8,
        "the number of frames to sample from a video",
        Section.PROMPT,
        type=int,
        minimum=1,
        maximum=64,
        metavar="N",
    )
    frame_size: int = declare_option(
        512,
        "the maximum length of a frame's or an image's longer side",
        Section.PROMPT,
        type=int,
        minimum=64,
        maximum=2000,
        metavar="PIXELS",
    )
    prompt: str | Path | None = declare_option(
        None, "your own Jinja prompt template for --model", Section.PROMPT, metavar="FILE"
    )
    refine_prompt: str | Path | None = declare_option(
        None, "your own Jinja prompt template for --refine", Section.PROMPT, metavar="FILE"
    )


@dataclass(frozen=True)
class CaptionOptions(InferenceOptions, _MediaOptions):
    """The command's own options are in a base class, so that their fields precede the inference options."""

    examples = (
        "harness caption --model gpt-6-luna --data clips.csv --media-column file",
        "harness caption --model gpt-6-luna --data clips.csv --media-column file \\\n"
        "    --refine claude-haiku-5-5 --max-cost 5",
    )
