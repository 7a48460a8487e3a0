"""Generated videos and images, whose frames are identified by their solid colours."""

from fractions import Fraction
from pathlib import Path

import av
from PIL import Image

COLORS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "yellow": (255, 255, 0)}


def write_video(
    path, images, fps=10, codec="libx264", rotation=0, pixel_aspect_ratio=None, **container_options
):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("wb") as file, av.open(file, "w", container_options=container_options) as container:
        stream = container.add_stream(codec, rate=fps)
        encoder = stream.codec_context
        encoder.width, encoder.height = images[0].size
        encoder.pix_fmt = "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        if pixel_aspect_ratio:
            encoder.sample_aspect_ratio = Fraction(pixel_aspect_ratio)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return Path(path)


def make_solid_image(color, size=(64, 48)):
    """Return an image of `color`, which is a key of `COLORS` or an RGB tuple."""
    return Image.new("RGB", size, COLORS.get(color, color))


def write_clip(path, *colors, frames_per_color=4, size=(64, 48), **video_options):
    images = [make_solid_image(color, size) for color in colors for _ in range(frames_per_color)]
    return write_video(path, images, **video_options)


def detect_color(image, position=None):
    """Return the key of `COLORS` that is nearest to the pixel at `position`, by default the centre."""
    pixel = image.convert("RGB").getpixel(position or (image.width // 2, image.height // 2))
    return min(COLORS, key=lambda name: sum(abs(a - b) for a, b in zip(COLORS[name], pixel, strict=True)))
