PYTHON ?= python3
BIN := .venv/bin
DEMO := examples/test_distilgpt2.py
RECORDING ?= recording.json

.PHONY: demo test hardware
.DELETE_ON_ERROR:

demo: .venv/.models
	$(BIN)/python examples/demo.py $(DEMO)

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

# In the Python at hand, with nothing installed. A simulation reaches it through PYTHONPATH.
hardware:
	PYTHONPATH="$${PYTHONPATH:+$$PYTHONPATH:}$(CURDIR)" $(PYTHON) -m pytest_gpumem trial --json="$(RECORDING)"

.venv/.models: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable ".[models]"
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable ".[dev]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
