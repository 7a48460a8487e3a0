"""The request guards of the web server of `harness serve`."""

import socket
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import harness
from tests.commands.serve.client import SERVE_OPTIONS, label_comment, send_request, submit_comment
from tests.helpers import create_toy_benchmark


@pytest.fixture
def url(server, monkeypatch):
    """The URL of a running page. A request that reaches the model fails the test."""
    monkeypatch.setenv("GRADIO_ALLOWED_PATHS", str(Path.cwd()))
    create_toy_benchmark()
    with harness.serve("gpt-4o", **SERVE_OPTIONS) as results:
        yield results.url
    assert not server.calls


def test_cross_origin_requests_are_rejected(url):
    port = urlsplit(url).port
    for headers in (
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{port + 1}"},
        {"Host": f"other.example:{port}", "Origin": f"http://other.example:{port}"},
    ):
        response, _ = submit_comment(url, "hello", **headers)
        assert response.status == 403


def test_file_routes_are_rejected(url):
    data_path = Path("toy/test.csv").absolute()
    for path in (
        f"/gradio_api/file={data_path}",
        f"/static/{data_path}",
        "/toy/test.csv",
        "/gradio_api/upload",
    ):
        assert send_request(url, path).status in (403, 404)


def test_oversized_input_is_rejected(url):
    assert send_request(url, "/gradio_api/queue/join", **{"Content-Length": "9999999"}).status == 413
    assert "longer than" in label_comment(url, "x" * 10_001)


def test_tunnelled_request_gets_the_page_with_its_security_policy(url):
    response = send_request(url, "/", Host="localhost:9000", Origin="http://localhost:9000")
    assert response.status == 200
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


def test_close_releases_the_port(server):
    create_toy_benchmark()
    with harness.serve("gpt-4o", **SERVE_OPTIONS) as results:
        assert send_request(results.url, "/").status == 200
    socket.create_server(("127.0.0.1", urlsplit(results.url).port)).close()
