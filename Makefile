PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The tests check our attacks against this. Its attacks need NumPy, SciPy and PyTorch, and none of its other dependencies.
ORACLE := byzfl==0.0.11

.PHONY: install demo test lint picture

install: $(VENV)/.user

demo: $(VENV)/.user
	$(BIN)/fedtier simulate

test: $(VENV)/.developer
	$(BIN)/pytest -n 2 --dist loadfile -m "not docker"

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

picture: $(VENV)/.developer
	$(BIN)/python -m docs.make_picture

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.user: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e ".[all]"
	touch $@

$(VENV)/.developer: Makefile pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	$(BIN)/pip install --quiet --no-deps $(ORACLE)
	touch $@ $(VENV)/.user
