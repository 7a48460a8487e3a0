"""The captioning pipeline: locate files, extract frames, draft descriptions and optionally refine them."""

import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from harness.commands.caption.caption_model import TYPICAL_DESCRIPTION_TOKENS, CaptionModel, CaptionPrompt
from harness.commands.caption.descriptions import parse_description
from harness.commands.caption.frames import (
    Frame,
    FrameSampling,
    UnreadableMediaError,
    create_blank_frame,
    sample_frames,
)
from harness.commands.caption.media import CaptionFailure, MediaFile, find_media
from harness.commands.caption.templates import render_caption_messages
from harness.core.console import ProgressBar
from harness.core.protocols import ImageFile
from harness.inference.pricing import estimate_text_tokens
from harness.inference.request_queue import RequestQueue
from harness.prompting.template import PromptTemplate

_MAX_THREADS = 8  # each holds decoded frames in memory
_MIN_TOKENS_PER_FRAME = 30
_CHARACTERS_PER_TOKEN = 4


class CaptionInput(NamedTuple):
    """The cells of a row that determine its description."""

    media_path: str  # as written in the table
    title: str


@dataclass(frozen=True)
class CaptionStage:
    model: CaptionModel
    template: PromptTemplate


class Captioner:
    """Builds the request queues of both stages, and reads the descriptions from the response cache."""

    def __init__(
        self,
        draft_stage: CaptionStage,
        refinement_stage: CaptionStage | None,
        sampling: FrameSampling,
        frame_directory: Path,
    ) -> None:
        """Extracted frames are stored in `frame_directory` until they are sent."""
        self._draft_stage = draft_stage
        self._refinement_stage = refinement_stage
        self._sampling = sampling
        self._frame_directory = frame_directory
        self._inputs: Collection[CaptionInput] = ()
        self.media_by_path: dict[str, MediaFile | CaptionFailure] = {}
        self._frames_by_media: dict[MediaFile, list[ImageFile]] = {}
        self._probe_image = self._save_frame(create_blank_frame(), "blank")

    def locate_media(self, inputs: Collection[CaptionInput], base_directory: Path) -> None:
        """Find and hash the file of each input. Relative paths are resolved against `base_directory`."""
        self._inputs = inputs
        paths = list(dict.fromkeys(caption_input.media_path for caption_input in inputs))
        self.media_by_path = _map_in_threads(
            lambda path: find_media(path, base_directory), paths, progress_title="reading files"
        )

    def extract_frames(self) -> None:
        """Decode every file without a cached draft, so that corrupt files are found before any request."""
        model = self._draft_stage.model
        uncached_files = [
            media
            for media in self.media_files
            if not model.get_cached_response(self._build_draft_prompt(media))
        ]
        results = _map_in_threads(
            self._extract_file_frames, uncached_files, progress_title="extracting frames"
        )
        for path, media in self.media_by_path.items():
            if isinstance(media, MediaFile) and media in results:
                result = results[media]
                if isinstance(result, CaptionFailure):
                    self.media_by_path[path] = result
                else:
                    self._frames_by_media[media] = result

    @property
    def media_files(self) -> list[MediaFile]:
        """The readable files, without duplicate contents."""
        readable_files = (media for media in self.media_by_path.values() if isinstance(media, MediaFile))
        return list(dict.fromkeys(readable_files))

    def build_draft_queues(self) -> list[RequestQueue]:
        prompts = [self._build_draft_prompt(media) for media in self.media_files]
        return [self._draft_stage.model.build_queue(prompts, [self._probe_image])]

    def build_refinement_queues(self, *, use_placeholder_drafts: bool = False) -> list[RequestQueue]:
        """Return the queue of the refinement stage in a list, which is empty without that stage.

        With `use_placeholder_drafts`, a text of typical length replaces each draft that has no response yet.
        """
        if self._refinement_stage is None:
            return []
        prompts = []
        for caption_input in self._inputs:
            media, draft = self.media_by_path[caption_input.media_path], self.get_draft(caption_input)
            if isinstance(media, CaptionFailure):
                continue
            if use_placeholder_drafts and isinstance(draft, CaptionFailure) and draft.cause == "failed":
                draft = media.sha256.ljust(_CHARACTERS_PER_TOKEN * TYPICAL_DESCRIPTION_TOKENS)
            if isinstance(draft, str):
                prompts.append(self._build_refinement_prompt(media, draft, caption_input.title))
        return [self._refinement_stage.model.build_queue(prompts)]

    def get_draft(self, caption_input: CaptionInput) -> str | CaptionFailure:
        media = self.media_by_path[caption_input.media_path]
        if isinstance(media, CaptionFailure):
            return media
        return parse_description(self._draft_stage.model.get_cached_response(self._build_draft_prompt(media)))

    def get_description(self, caption_input: CaptionInput) -> str | CaptionFailure:
        """Return the refined description, or the draft if there is no refinement stage."""
        media, draft = self.media_by_path[caption_input.media_path], self.get_draft(caption_input)
        if self._refinement_stage is None or isinstance(draft, CaptionFailure):
            return draft
        assert isinstance(media, MediaFile)
        prompt = self._build_refinement_prompt(media, draft, caption_input.title)
        return parse_description(self._refinement_stage.model.get_cached_response(prompt))

    @property
    def are_frames_ignored(self) -> bool:
        """Whether every draft's reported input token count is too low to include its frames.

        Some servers silently drop the images for a text-only model, which then hallucinates a description.
        """
        caption_model = self._draft_stage.model
        if caption_model.model.api is None:
            return False
        is_too_low = []
        for prompt in map(self._build_draft_prompt, self.media_files):
            if (response := caption_model.get_cached_response(prompt)) and response.usage:
                text_tokens = sum(estimate_text_tokens(message["content"]) for message in prompt.messages)
                frame_count = len(prompt.images) or 1  # no frames are extracted for a cached draft
                is_too_low.append(response.usage.input < text_tokens + _MIN_TOKENS_PER_FRAME * frame_count)
        return bool(is_too_low) and all(is_too_low)

    def _build_draft_prompt(self, media: MediaFile) -> CaptionPrompt:
        messages = render_caption_messages(self._draft_stage.template, kind=media.kind)
        frame_count = self._sampling.frame_count if media.kind == "video" else 1
        image_source = media.sha256, frame_count, self._sampling.max_side
        return CaptionPrompt(media.name, messages, image_source, self._frames_by_media.get(media, ()))

    def _build_refinement_prompt(self, media: MediaFile, draft: str, title: str) -> CaptionPrompt:
        assert self._refinement_stage
        template = self._refinement_stage.template
        messages = render_caption_messages(template, draft=draft, title=title, kind=media.kind)
        return CaptionPrompt(media.name, messages)

    def _extract_file_frames(self, media: MediaFile) -> list[ImageFile] | CaptionFailure:
        try:
            frames = sample_frames(media.path, self._sampling)
        except UnreadableMediaError as error:
            return CaptionFailure("unreadable", str(error))
        return [self._save_frame(frame, f"{media.sha256}-{index}") for index, frame in enumerate(frames)]

    def _save_frame(self, frame: Frame, stem: str) -> ImageFile:
        path = self._frame_directory / f"{stem}.jpg"
        path.write_bytes(frame.jpeg)
        return ImageFile(path, frame.width, frame.height)


def _map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], progress_title: str
) -> dict[Item, Result]:
    """Return `function(item)` by item, computed on a thread pool with a progress bar."""
    results = {}
    pool = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
    try:
        with ProgressBar(progress_title, len(items)) as progress:
            for item, result in zip(items, pool.map(function, items), strict=True):
                results[item] = result
                progress.advance(1)
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the queued items
    return results
