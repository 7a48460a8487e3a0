"""`harness report`: a self-contained HTML page with all tables and charts, and figures for a paper."""
