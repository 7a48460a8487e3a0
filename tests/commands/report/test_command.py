"""The files that `harness report` writes, tested without a browser."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

import harness
from tests.commands.report.report_runs import SOURCES, create_report_runs
from tests.helpers import create_toy_benchmark, make_toy_labels, start_cli_process, write_prediction_file
from tests.rendering.pdf_text import extract_pdf_text, requires_pdftotext

FIGURE_STEMS = ["scores", "context", "class-f1", "cost", "confusion-tone", "confusion-size"]


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    """The shared runs' directory, with a second report, again.html, and its figures."""
    directory, _ = create_report_runs(tmp_path_factory.getbasetemp())
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_STATE_HOME", f"{directory}-state")
        harness.report(
            [directory / name for name in SOURCES],
            data=directory / "toy",
            output=directory / "again.html",
            figures=directory / "figures",
        )
    return directory


@pytest.fixture
def embedded_json(report_directory):
    html = (report_directory / "report.html").read_text(encoding="utf-8")
    return re.search(r'type="application/json">(.*?)</script>', html)[1]


@pytest.fixture
def prediction_files():
    """The directory `p`, with two repeats of a system and one run of the same system with titles."""
    create_toy_benchmark()
    for name, error_indices in {"a": [0], "b": [1, 2, 3]}.items():
        labels = make_toy_labels(30, error_indices)
        write_prediction_file(f"p/{name}.json", labels, model_name="m", prompt_type="zero_shot")
    write_prediction_file("p/c.json", make_toy_labels(30, [0]), model_name="m", prompt_type="zero_title")


def render_report(cli, flags=""):
    cli(f"report p --data toy {flags}")
    return Path("report.html").read_text(encoding="utf-8")


def test_each_figure_is_written_as_pdf_and_png(report_directory):
    expected_names = {f"{stem}.{extension}" for stem in FIGURE_STEMS for extension in ("pdf", "png")}
    assert {path.name for path in (report_directory / "figures").iterdir()} == expected_names


@pytest.mark.parametrize("stem", FIGURE_STEMS)
def test_figure_is_not_clipped(report_directory, stem):
    pixels = imread(report_directory / "figures" / f"{stem}.png")
    assert (pixels < 1).any()
    assert (pixels[[0, -1]] == 1).all()
    assert (pixels[:, [0, -1]] == 1).all()


def test_output_is_reproducible_in_another_environment(report_directory):
    shutil.copytree(report_directory, "copy", ignore=shutil.ignore_patterns("figures", "*.html"))
    Path("copy/matplotlibrc").write_text("text.color: red\n")
    process = start_cli_process(
        f"report {' '.join(SOURCES)} --data toy --figures figures",
        cwd="copy",
        env=os.environ | {"PYTHONHASHSEED": "7", "SOURCE_DATE_EPOCH": "1"},
    )
    assert "12 files in figures" in process.communicate()[0]
    assert Path("copy/report.html").read_bytes() == (report_directory / "again.html").read_bytes()
    for path in (report_directory / "figures").iterdir():
        assert Path("copy/figures", path.name).read_bytes() == path.read_bytes(), path.name


@requires_pdftotext
def test_score_panels_share_one_scale(report_directory):
    text = re.sub(" +", " ", extract_pdf_text(report_directory / "figures/scores.pdf"))
    assert re.search(r"\n(( \d+){3,})\1\1\n", text)


@requires_pdftotext
def test_cost_legend_states_the_score_and_price(report_directory):
    assert "plain, 0-shot, +title: 100.0 at $2.00" in extract_pdf_text(report_directory / "figures/cost.pdf")


def test_report_without_figures_does_not_import_matplotlib():
    create_toy_benchmark()
    write_prediction_file("p.json", make_toy_labels(30))
    script = "import harness, sys; harness.report('p.json', data='toy'); print('matplotlib' in sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert process.stdout.splitlines()[-1] == "False"


def test_class_f1_is_the_mean_over_runs(cli, prediction_files):
    class_table = render_report(cli).partition('id="classes-1"')[2]
    assert f">{100 * np.mean([18 / 19, 18 / 21]):.1f}</td>" in class_table


def test_small_difference_is_reported_as_not_significant(cli, prediction_files):
    html = render_report(cli)
    assert "There is no significant change in 1 comparison" in html
    assert "The other system is not significantly worse" in html


def test_top_option_limits_the_score_chart(cli, prediction_files):
    section = render_report(cli, "--top 1").partition('id="scores"')[2].partition("</section>")[0]
    assert "the best 1 of 2 systems" in section
    assert section.count('class="track"') == 1


def test_embedded_data_is_much_smaller_than_the_stored_runs(report_directory, embedded_json):
    stored_bytes = sum(path.stat().st_size for path in report_directory.glob("runs/*/*e*s.jsonl"))
    assert len(embedded_json) < stored_bytes / 5


def test_embedded_responses_are_truncated(embedded_json):
    [dataset] = json.loads(embedded_json)
    invalid_outcomes = [value for value in dataset["pool"] if isinstance(value, list) and "no_label" in value]
    assert max(len(response) for *_, response in invalid_outcomes) < 2100
