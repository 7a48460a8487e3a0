PYTHON ?= python3
BIN := .venv/bin
DEMO := --benchmark demo

.PHONY: demo test lint

# An inherited timeout above 24 days overflows the Hub's HTTP client.
demo: export HF_HUB_ETAG_TIMEOUT = 300
demo: .venv/local
	$(BIN)/harness train --model majority,tfidf $(DEMO) >/dev/null
	$(BIN)/harness run --model HuggingFaceTB/SmolLM2-135M-Instruct --shots 5 $(DEMO) >/dev/null
	$(BIN)/harness leaderboard $(DEMO)
	$(BIN)/harness report $(DEMO)

test: .venv/dev
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp per extra, so that each is installed once and again when pyproject.toml changes.
.venv/local .venv/dev: .venv/%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
