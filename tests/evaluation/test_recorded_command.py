"""The command line and prompt template that a run records in `run.json`."""

import json
from pathlib import Path

import pytest

from tests.helpers import create_toy_benchmark


@pytest.fixture
def manifest_text(cli, server):
    """The `run.json` of a run whose `--base-url` has a password and a key."""
    url = server.url.replace("//", "//me:hunter22@")
    [run] = cli.json(
        f"run --model m --base-url {url}/v1?key=hunter22 --data {create_toy_benchmark(3)} --shots 2"
    )
    return Path(run["path"], "run.json").read_text()


def test_run_records_its_command_without_credentials(server, manifest_text):
    expected = f"harness run --model m --base-url {server.url}/v1 --data toy --shots 2"
    assert json.loads(manifest_text)["command"] == expected
    assert "hunter22" not in manifest_text


def test_run_records_its_template_source(manifest_text):
    assert "{{ text }}" in json.loads(manifest_text)["template_source"]["parts/sample.jinja"]
