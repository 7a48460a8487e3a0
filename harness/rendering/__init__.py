"""Renders results as terminal text, Markdown, HTML, LaTeX, charts and data files."""
