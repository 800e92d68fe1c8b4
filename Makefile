PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The tests run in parallel processes, so each keeps to one thread.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --dist loadfile

.PHONY: demo test panel studies lint docs benchmarks notebooks

demo: $(VENV)/installed
	$(BIN)/python models/ballistics.py

test: $(VENV)/installed-test
	$(PYTEST)

panel: $(VENV)/installed-test
	$(PYTEST) --dist load -m panel

studies: $(VENV)/installed-test
	$(PYTEST) -m study

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Builds the manual as a site in build/site. Any warning is an error.
docs: $(VENV)/installed-dev
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/site

benchmarks: $(VENV)/installed-benchmarks
	$(BIN)/python -m benchmarks

# Runs each notebook, and stores it with its output.
notebooks: $(VENV)/installed-dev
	$(BIN)/jupyter execute --inplace --timeout=120 notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
