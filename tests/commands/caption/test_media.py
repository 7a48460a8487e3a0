import os
from pathlib import Path

import pytest

from harness.commands.caption.media import find_media


def test_named_pipe_is_unreadable():
    os.mkfifo("pipe.mp4")
    assert find_media("pipe.mp4", Path()).cause == "unreadable"


def test_directory_is_unreadable():
    assert find_media(".", Path()).cause == "unreadable"


@pytest.mark.parametrize("cell", ["a\0b", "file.mp4/a"])
def test_invalid_path_is_missing(cell):
    Path("file.mp4").touch()
    assert find_media(cell, Path()).cause == "missing"


def test_url_is_not_downloaded(server):
    received_requests = []
    server.before_route = received_requests.append
    assert "it is a URL" in find_media(f"{server.url}/a.mp4", Path()).detail
    assert not received_requests
