"""Resolution of a path in the user's table to a media file, which is identified by its content hash."""

import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from harness.commands.caption.frames import UnreadableMediaError, is_still_image
from harness.core.serialization import hash_file

_URL_PATTERN = re.compile(r"[a-z][a-z\d+.-]+://|www\.", re.IGNORECASE)


@dataclass(frozen=True)
class MediaFile:
    """A video or image file. Files with the same content compare equal."""

    sha256: str
    kind: Literal["image", "video"]
    path: Path = field(compare=False)
    name: str = field(compare=False)  # the path as written in the table


@dataclass(frozen=True)
class CaptionFailure:
    """The reason why a row has no description."""

    cause: str  # the value of the output's `_cause` column
    detail: str  # a clause for log messages


def find_media(cell: str, base_directory: Path) -> MediaFile | CaptionFailure:
    """Return the file at the path in `cell`, relative to `base_directory`, or why it cannot be used."""
    if _URL_PATTERN.match(cell):
        return CaptionFailure("missing", "it is a URL, and only local files are supported")
    path = base_directory / cell
    try:
        if not path.exists():
            path = base_directory / cell.replace("\\", "/")  # the table may have been written on Windows
        if not stat.S_ISREG(path.stat().st_mode):
            return CaptionFailure("unreadable", "it is a directory or a special file")
        return MediaFile(hash_file(path), "image" if is_still_image(path) else "video", path, cell)
    except FileNotFoundError, NotADirectoryError, ValueError:
        return CaptionFailure("missing", f"there is no such file in {base_directory.absolute()}")
    except OSError as error:
        return CaptionFailure("unreadable", str(error.strerror))
    except UnreadableMediaError as error:
        return CaptionFailure("unreadable", str(error))
