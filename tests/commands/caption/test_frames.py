import io
from pathlib import Path

import av
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from harness.commands.caption.frames import FrameSampling, UnreadableMediaError, sample_frames
from harness.commands.caption.media import find_media
from tests.clips import COLORS, detect_color, make_solid_image, write_clip, write_video


def sample_images(path, frame_count=4, max_side=512):
    frames = sample_frames(Path(path), FrameSampling(frame_count, max_side))
    return [Image.open(io.BytesIO(frame.jpeg)) for frame in frames]


def sample_colors(path, frame_count=4):
    return [detect_color(image) for image in sample_images(path, frame_count)]


def make_two_color_image():
    """Return a 96 x 48 image whose left half is red and whose right half is blue."""
    image = make_solid_image("blue", (96, 48))
    image.paste(make_solid_image("red", (48, 48)))
    return image


@pytest.mark.parametrize("fps", [25, 1], ids=["sequential", "seeking"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.mkv", {}),
        ("a.ts", {}),
        ("a.flv", {}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.webm", {"codec": "libvpx"}),
        ("no-duration.webm", {"codec": "libvpx", "live": "1"}),
    ],
)
def test_frames_are_evenly_spaced(name, options, fps):
    assert sample_colors(write_clip(name, *COLORS, frames_per_color=12, fps=fps, **options)) == [*COLORS]


def test_long_video_is_sampled_by_seeking():
    """The packets between the sampled frames are corrupted, so sequential decoding would fail."""
    path = write_clip("long.mp4", *COLORS, frames_per_color=500, codec="mpeg4")
    with av.open(path) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux() if packet.size]
    content = bytearray(path.read_bytes())
    for index, (offset, size) in enumerate(packets):
        if index > 30 and abs(index % 500 - 250) > 30:
            content[offset : offset + size] = b"\xff" * size
    path.write_bytes(content)
    with pytest.raises(av.FFmpegError), av.open(path) as container:
        list(container.decode())
    assert sample_colors(path) == [*COLORS]


@pytest.mark.parametrize(
    ("colors", "frames_per_color"), [(["red"], 1), (["red", "blue"], 1), (["green"], 50)]
)
def test_duplicate_frames_are_dropped(colors, frames_per_color):
    path = write_clip("clip.mp4", *colors, frames_per_color=frames_per_color)
    assert sample_colors(path, frame_count=8) == colors


def test_tiny_video_is_upscaled():
    assert sample_images(write_clip("tiny.mp4", "red", size=(2, 4)))[0].size == (32, 64)


def test_large_video_is_downscaled():
    path = write_clip("large.mp4", "red", frames_per_color=1, size=(1280, 720))
    assert sample_images(path)[0].size == (512, 288)


def test_large_image_is_downscaled():
    make_solid_image("red", (1000, 4000)).save("tall.jpg")
    assert sample_images("tall.jpg", max_side=200)[0].size == (50, 200)


def test_pixel_aspect_ratio_is_applied():
    assert sample_images(write_clip("anamorphic.mp4", "red", pixel_aspect_ratio=2))[0].size == (128, 48)


@pytest.fixture(params=["phone.mp4", "phone.jpg"])
def rotated_media_path(request):
    """A video or photo whose metadata specifies a clockwise rotation by 90 degrees."""
    path = request.param
    if path.endswith(".mp4"):
        return write_video(path, [make_two_color_image()], rotation=-90)
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "PhoneMaker"  # the Orientation and Make tags
    make_two_color_image().save(path, exif=exif, comment="at home")
    return path


def test_rotation_metadata_is_applied(rotated_media_path):
    [image] = sample_images(rotated_media_path)
    assert image.size == (48, 96)
    assert detect_color(image, (24, 10)) == "red"


def test_metadata_is_stripped(rotated_media_path):
    [image] = sample_images(rotated_media_path)
    assert not image.getexif()
    assert "comment" not in image.info


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png"])
def test_animation_is_sampled_as_video(name):
    first_image, *other_images = map(make_solid_image, COLORS)
    first_image.save(name, save_all=True, append_images=other_images)
    assert find_media(name, Path()).kind == "video"
    assert sample_colors(name, frame_count=8) == [*COLORS]


@pytest.mark.parametrize(
    ("name", "mode", "save_options"),
    [
        ("cmyk.jpg", "CMYK", {}),
        ("palette.gif", "P", {}),
        ("mpo.jpg", "RGB", {"format": "MPO", "save_all": True, "append_images": [make_solid_image("blue")]}),
        ("misnamed.mp4", "RGB", {"format": "PNG"}),
    ],
)
def test_still_image_yields_one_frame_with_its_color(name, mode, save_options):
    make_solid_image("red").convert(mode).save(name, **save_options)
    assert find_media(name, Path()).kind == "image"
    assert sample_colors(name) == ["red"]


def test_16_bit_image_is_scaled_to_8_bits():
    Image.new("I;16", (40, 40), 2**14).save("16-bit.png")
    assert sample_images("16-bit.png")[0].getpixel((9, 9))[0] == 64


def test_transparent_image_has_grey_background():
    Image.new("RGBA", (40, 40)).save("transparent.png")
    assert sample_images("transparent.png")[0].getpixel((9, 9))[0] == 128


@pytest.mark.parametrize(
    ("content", "expected_reason"), [("", "empty"), ("<html>Not found</html>", "corrupt")]
)
def test_non_media_file_is_unreadable(content, expected_reason):
    Path("file.mp4").write_text(content)
    with pytest.raises(UnreadableMediaError, match=expected_reason):
        sample_images("file.mp4")


def test_heic_photo_is_unreadable():
    with pytest.raises(UnreadableMediaError, match="HEIC"):
        sample_images(write_clip("photo.mp4", "red", brand="heic"))


def test_audio_file_is_unreadable():
    with av.open("song.mp4", "w") as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        silence = av.AudioFrame("s16", "mono", 4096)
        silence.sample_rate = 8000
        container.mux([*stream.encode(silence), *stream.encode()])
    with pytest.raises(UnreadableMediaError, match="only audio"):
        sample_images("song.mp4")


def test_file_name_is_not_parsed_as_ffmpeg_protocol():
    write_clip("other.ts", "red")
    assert sample_colors(write_clip("blue.mp4", "blue").rename("concat:other.ts")) == ["blue"]


def test_playlists_are_not_followed(server):
    received_requests = []
    server.before_route = received_requests.append
    write_clip("other.ts", "red")
    Path("list.ffconcat").write_text("ffconcat version 1.0\nfile other.ts\n")
    for name, target in {"local.m3u8": "other.ts", "remote.m3u8": f"{server.url}/a.ts"}.items():
        Path(name).write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n")
    for name in ("list.ffconcat", "local.m3u8", "remote.m3u8"):
        with pytest.raises(UnreadableMediaError):
            sample_images(name)
    assert not received_requests


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["a.mp4", "a.mkv", "a.jpg", "a.gif"]), st.floats(0, 1), st.binary(max_size=30))
def test_corrupt_file_yields_frames_or_unreadable_error(name, relative_offset, replacement):
    """The file is overwritten with `replacement` at the offset, or truncated there if that is empty."""
    if not Path(name).exists():
        if name in ("a.jpg", "a.gif"):
            make_two_color_image().save(name)
        else:
            write_clip(name, *COLORS)
    content = Path(name).read_bytes()
    offset = int(relative_offset * len(content))
    tail = content[offset + len(replacement) :] if replacement else b""
    Path("corrupt").write_bytes(content[:offset] + replacement + tail)
    try:
        assert all(max(image.size) <= 512 for image in sample_images("corrupt"))
    except UnreadableMediaError as error:
        assert str(error)
