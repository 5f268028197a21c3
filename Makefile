PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST ?= .venv-lowest
SMALL ?= .venv-small
# The tests check our attacks against this. Its attacks need NumPy, SciPy and PyTorch, and none of its other dependencies.
ORACLE := byzfl==0.0.11

# Between them, these put every dependency to work: reading, simulating, reporting, exporting and deploying.
MAIN_JOB := tests/test_manual.py::test_the_tutorial_leads_from_an_empty_folder_to_predictions_and_a_fleet \
	tests/cli/test_simulate.py tests/data/files tests/serving/test_export.py tests/link/grpc/test_capacity.py \
	tests/deployment/test_runs.py tests/deployment/test_monitoring.py

.PHONY: install install-small demo test test-slow small lowest lint docs picture

install: $(VENV)/.user

demo: $(VENV)/.user
	$(BIN)/fedtier simulate

# Three workers keep two cores busy, since many tests wait for nodes. Idle threads must then sleep rather than spin.
test: $(VENV)/.developer
	OMP_WAIT_POLICY=PASSIVE OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/pytest -n 3 --dist loadfile -m "not docker and not slow"

test-slow: $(VENV)/.developer
	$(BIN)/pytest -m slow

install-small: | $(SMALL)/bin/python
	$(SMALL)/bin/pip install --quiet ./device

# `test` runs these too, but with borrowed dependencies unless SMALL_VENV is set.
small: $(VENV)/.developer install-small
	SMALL_VENV=$(abspath $(SMALL)) $(BIN)/pytest tests/test_small_install.py

lowest: $(LOWEST)/.lowest
	$(LOWEST)/bin/pytest $(MAIN_JOB)

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.developer
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

picture: $(VENV)/.developer
	$(BIN)/python -m docs.make_picture

$(BIN)/python $(LOWEST)/bin/python $(SMALL)/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fedtier needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(@:/bin/python=)

$(VENV)/.user: pyproject.toml constraints.txt | $(BIN)/python
	sh scripts/install-torch.sh $(BIN)/python constraints.txt
	$(BIN)/pip install --quiet -c constraints.txt -e ".[all]"
	touch $@

$(VENV)/.developer: Makefile pyproject.toml constraints.txt | $(BIN)/python
	sh scripts/install-torch.sh $(BIN)/python constraints.txt
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	$(BIN)/pip install --quiet --no-deps $(ORACLE)
	touch $@ $(VENV)/.user

$(LOWEST)/.lowest: Makefile pyproject.toml | $(LOWEST)/bin/python
	$(LOWEST)/bin/python scripts/lowest_versions.py > $(LOWEST)/constraints.txt
	sh scripts/install-torch.sh $(LOWEST)/bin/python $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet -c $(LOWEST)/constraints.txt -e ".[onnx]" hypothesis openpyxl pytest
	touch $@
