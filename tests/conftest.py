"""The fixtures and process settings that all tests share."""

import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from harness.core.console import reset_warnings
from harness.core.endpoints import ENDPOINTS
from tests.helpers import FIXTURE_SERVER_PORT, SHARED_DATA_DIRECTORY, CliRunner
from tests.loopback import LoopbackServer

# Many tests start a subprocess, and without cached bytecode each one would recompile the same libraries.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"  # An inherited value above 24 days overflows the HTTP client.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The suite runs one process per core.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_runtest_setup():
    """Freeze the live objects, so that garbage collections in a test skip the imported libraries."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # At exit, Triton reports frozen objects as leaks.


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Start every test in an empty directory, with no warning shown yet and no key for a real provider."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", f"{tmp_path}-state")  # for the receipts of output files
    for name in list(os.environ):
        if name.startswith((*(f"{provider.upper()}_" for provider in ENDPOINTS), "RAY_ADDRESS")):
            monkeypatch.delenv(name)
    with reset_warnings():
        yield


def start_loopback_server(monkeypatch, port=0):
    """Yield a running server, with every provider's environment variables pointing to it."""
    with LoopbackServer(port=port) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def server(monkeypatch):
    yield from start_loopback_server(monkeypatch)


@pytest.fixture
def fixture_server(monkeypatch):
    """A server on the port that the stored fixtures were recorded with."""
    with FileLock(Path(tempfile.gettempdir(), f"port-{FIXTURE_SERVER_PORT}.lock")):
        yield from start_loopback_server(monkeypatch, FIXTURE_SERVER_PORT)


@pytest.fixture
def cli(capsys):
    return CliRunner(capsys)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA_DIRECTORY.is_dir():
        pytest.skip("the benchmarks in ../shared/data are absent")
    return SHARED_DATA_DIRECTORY


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    from tests.tiny_models import TinyModels

    return TinyModels(tmp_path_factory.mktemp("models"))
