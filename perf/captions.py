"""`caption` against the loopback server, from the shell and from Python, beside decoding every frame."""

import shutil
import time
from argparse import Namespace
from pathlib import Path

import av
from PIL import Image

from perf.commands import start_server_process, time_python_call, time_shell_command
from perf.measure import run_benchmarks
from tests.clips import write_video
from tests.helpers import write_csv

ROWS_PER_VIDEO = {100: 10, 100_000: 250}
OPTIONS = {"model": "gpt-4o", "data": "clips.csv", "media_column": "file"}


def _write_videos(count: int) -> list[Path]:
    """Return `count` videos of ten seconds at 640 by 360, which differ only in their metadata."""
    texture = Image.effect_mandelbrot((1280, 360), (-2, -1, 1, 1), 100).convert("RGB")
    pictures = [texture.crop((2 * step, 0, 2 * step + 640, 360)) for step in range(250)]
    first = write_video("videos/first.mp4", pictures, rate=25)
    paths = [Path(f"videos/{index}.mp4") for index in range(count)]
    for path in paths:
        with av.open(first) as source, av.open(path, "w") as copy:
            copy.metadata["title"] = path.name
            stream = copy.add_stream_from_template(source.streams.video[0])
            for packet in source.demux():
                if packet.size:
                    packet.stream = stream
                    copy.mux(packet)
    return paths


def _time_decoding(paths: list[Path]) -> float:
    started = time.perf_counter()
    for path in paths:
        with av.open(path) as video:
            video.streams.video[0].codec_context.thread_type = "AUTO"
            for _ in video.decode(video=0):
                pass
    return time.perf_counter() - started


def measure_captions(_: Namespace) -> None:
    with start_server_process():
        for row_count, rows_per_video in ROWS_PER_VIDEO.items():
            paths = _write_videos(row_count // rows_per_video)
            write_csv(
                "clips.csv",
                [
                    {"text": f"comment {row}", "file": paths[row // rows_per_video]}
                    for row in range(row_count)
                ],
            )
            decoding_seconds = _time_decoding(paths)
            print(
                f"{row_count:,} rows, {len(paths):,} videos, which PyAV alone decodes in "
                f"{decoding_seconds:.1f} s"
            )
            for call in (time_shell_command, time_python_call):
                shutil.rmtree("runs", ignore_errors=True)
                Path("clips-captioned.csv").unlink(missing_ok=True)
                for attempt in ("first", "again"):
                    started = time.perf_counter()
                    call("caption", OPTIONS)
                    print(f"  {call.__name__}, {attempt}: {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    run_benchmarks(measure_captions)
