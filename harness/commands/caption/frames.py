"""Sampling of downscaled, upright JPEG frames from a video or an image.

At most two frames are held in memory at full resolution.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition
from PIL import Image, ImageOps, UnidentifiedImageError

from harness.core.errors import summarize_error

_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_ANIMATED_FORMATS = ("PNG", "WEBP", "GIF", "AVIF")  # extra frames in JPEG and TIFF are previews or pages
# Only self-contained formats are allowed, since a playlist would make FFmpeg open other files and URLs.
_FFMPEG_CONTAINER_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,flv,mpeg,mpegvideo,mpegts,ogg,asf,mxf",
    "protocol_whitelist": "none",
}
_HEIC_BRANDS = ("heic", "heix", "mif1")  # tiled images, of which FFmpeg would decode only one tile
_MIN_SEEK_SECONDS = 2  # shorter distances are covered by decoding sequentially
_MIN_SIDE_PIXELS = 32  # some models reject smaller images
_JPEG_QUALITY = 85


class FrameSampling(NamedTuple):
    frame_count: int
    max_side: int  # the maximum length of a frame's longer side, in pixels


class Frame(NamedTuple):
    jpeg: bytes
    width: int
    height: int


class UnreadableMediaError(Exception):
    """No frame can be decoded from a file. The message is a clause that gives the reason."""


class _SeekError(Exception):
    """A seek did not reach the requested timestamp."""


def sample_frames(path: Path, sampling: FrameSampling) -> list[Frame]:
    """Return evenly spaced frames in order, without duplicates, so a short or static clip yields fewer."""
    with _translate_decoding_errors(), _open_image(path) as image:
        if image is None:
            frames = _sample_video_frames(path, sampling)
        else:
            frames = _sample_image_frames(image, sampling)
    if not frames:
        raise UnreadableMediaError("none of its frames can be decoded")
    return list(dict.fromkeys(frames))


def is_still_image(path: Path) -> bool:
    with _translate_decoding_errors(), _open_image(path) as image:
        return image is not None and _count_image_frames(image) == 1


def create_blank_frame() -> Frame:
    return _encode_jpeg(Image.new("RGB", (64, 64), "grey"))


@contextmanager
def _translate_decoding_errors() -> Iterator[None]:
    try:
        yield
    except UnreadableMediaError:
        raise
    except av.FFmpegError as error:
        raise UnreadableMediaError(
            f"it is corrupt, or not in a supported video or image format: {error.strerror}"
        ) from None
    except Exception as error:  # a decoder can raise any exception for a corrupt file
        raise UnreadableMediaError(summarize_error(error)) from None


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image | None]:
    """Yield the image at `path`, or None if the file is in none of `_IMAGE_FORMATS`."""
    with path.open("rb") as file:
        try:
            image = Image.open(file, formats=_IMAGE_FORMATS)
        except UnidentifiedImageError:
            image = None
        yield image


def _count_image_frames(image: Image.Image) -> int:
    return getattr(image, "n_frames", 1) if image.format in _ANIMATED_FORMATS else 1


def _compute_segment_midpoints(segment_count: int) -> list[float]:
    """Return the midpoints of equal segments of [0, 1], which avoid a black first or last frame."""
    return [(index + 0.5) / segment_count for index in range(segment_count)]


def _sample_image_frames(image: Image.Image, sampling: FrameSampling) -> list[Frame]:
    total_frames = _count_image_frames(image)
    # This makes the JPEG decoder downscale while it decodes.
    image.draft(None, (2 * sampling.max_side, 2 * sampling.max_side))
    midpoints = _compute_segment_midpoints(sampling.frame_count)
    frames = []
    for index in sorted({int(fraction * total_frames) for fraction in midpoints}):
        image.seek(index)
        upright_image = _convert_to_rgb(ImageOps.exif_transpose(image))
        size = _compute_scaled_size(upright_image.width, upright_image.height, sampling.max_side)
        frames.append(_encode_jpeg(upright_image.resize(size, reducing_gap=3)))
    return frames


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit greyscale, which `convert` would clip instead of scaling
        image = image.convert("I").point(lambda level: level / 256)
    if image.has_transparency_data:
        # Both black and white text are legible on a grey background.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "grey"), image.convert("RGBA"))
    return image.convert("RGB")


def _sample_video_frames(path: Path, sampling: FrameSampling) -> list[Frame]:
    if not path.stat().st_size:
        raise UnreadableMediaError("it is empty")
    with _open_video(path) as (container, stream):
        start, end = _read_time_range(container, stream)
    midpoints = _compute_segment_midpoints(sampling.frame_count)
    timestamps = [start + fraction * (end - start) for fraction in midpoints]
    try:
        return _decode_frames_at(path, timestamps, sampling.max_side, allow_seeking=True)
    except av.FFmpegError, _SeekError:  # the file's seek index is missing or incorrect
        return _decode_frames_at(path, timestamps, sampling.max_side, allow_seeking=False)


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Yield the container and its first video stream that is not cover art."""
    # FFmpeg receives a file object, since it would parse a file name such as concat:a|b as a protocol.
    with (
        path.open("rb") as file,
        av.open(file, "r", container_options=_FFMPEG_CONTAINER_OPTIONS) as container,
    ):
        if container.metadata.get("major_brand") in _HEIC_BRANDS:
            raise UnreadableMediaError("it is a HEIC photo; convert it to JPEG")
        streams = [
            stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic
        ]
        if not streams:
            raise UnreadableMediaError("it has no video stream, only audio or data")
        yield container, streams[0]


def _read_time_range(container: InputContainer, stream: av.VideoStream) -> tuple[float, float]:
    """Return the start and end timestamps of `stream`, in seconds."""
    assert stream.time_base
    start = float((stream.start_time or 0) * stream.time_base)
    if stream.duration:
        return start, start + float(stream.duration * stream.time_base)
    if container.duration:
        return start, start + container.duration / av.time_base
    # A browser's recording declares no duration. Demuxing its packets is much faster than decoding them.
    packet_ends = ((packet.pts or 0) + (packet.duration or 0) for packet in container.demux(stream))
    return start, float(max(packet_ends, default=0) * stream.time_base)


def _decode_frames_at(
    path: Path, timestamps: Sequence[float], max_side: int, *, allow_seeking: bool
) -> list[Frame]:
    """Return the frame that is displayed at each of `timestamps`, which are increasing and in seconds."""
    frames = []
    with _open_video(path) as (container, stream):
        assert stream.time_base
        decoder = container.decode(stream)
        frame, next_frame = next(decoder, None), next(decoder, None)
        if frame is None:
            return []
        for timestamp in timestamps:
            if allow_seeking and next_frame and timestamp - _get_timestamp(next_frame) > _MIN_SEEK_SECONDS:
                container.seek(int(timestamp / stream.time_base), stream=stream)
                decoder = container.decode(stream)
                frame, next_frame = next(decoder, None), next(decoder, None)
                if frame is None or _get_timestamp(frame) > timestamp + _MIN_SEEK_SECONDS:
                    raise _SeekError
            while next_frame and _get_timestamp(next_frame) <= timestamp:
                frame, next_frame = next_frame, next(decoder, None)
            frames.append(_convert_video_frame(frame, stream, max_side))
    return frames


def _get_timestamp(frame: av.VideoFrame) -> float:
    return frame.time or 0.0


def _convert_video_frame(frame: av.VideoFrame, stream: av.VideoStream, max_side: int) -> Frame:
    """Return `frame` with square pixels, scaled to `max_side` and rotated to its display orientation."""
    pixel_aspect_ratio = float(stream.sample_aspect_ratio or 1)
    width, height = _compute_scaled_size(frame.width * pixel_aspect_ratio, frame.height, max_side)
    image = frame.to_image(width=width, height=height, interpolation="AREA")
    return _encode_jpeg(image.rotate(frame.rotation, expand=True))


def _compute_scaled_size(width: float, height: float, max_side: int) -> tuple[int, int]:
    """Return a size with sides between `_MIN_SIDE_PIXELS` and `max_side`, upscaling only if necessary."""
    scale = min(max_side / max(width, height), max(1, _MIN_SIDE_PIXELS / min(width, height)))
    return max(_MIN_SIDE_PIXELS, round(width * scale)), max(_MIN_SIDE_PIXELS, round(height * scale))


def _encode_jpeg(image: Image.Image) -> Frame:
    image.info.clear()  # so that no metadata is sent to the model
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return Frame(buffer.getvalue(), *image.size)
