"""Extracts the text of PDF files with pdftotext."""

import shutil
import subprocess

import pytest

requires_pdftotext = pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")


def extract_pdf_text(path):
    command = ["pdftotext", "-layout", path, "-"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
