PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
ORACLE_VENV := .venv-oracle
SOURCES := pyproject.toml setup.py $(shell find src/kvreplay -type f -not -name '*.pyc')

.PHONY: demo test lint bench schemas oracle clean

demo: $(VENV)/installed
	$(BIN)/kvreplay run traces/w600.jsonl --cache lru:64GB

test: $(VENV)/dev
	$(BIN)/python -m pytest -n 2

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

bench: $(VENV)/installed
	$(BIN)/python benchmarks/run.py

schemas: $(VENV)/installed
	$(BIN)/python schemas/generate.py

oracle: $(ORACLE_VENV)/installed
	$(ORACLE_VENV)/bin/python -m oracle tests/serving/vllm

clean:
	rm -rf $(VENV) $(ORACLE_VENV) benchmarks/data

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Not an editable install: the tests and the demo run the compiled package, as users do.
$(VENV)/installed: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet .
	touch $@

$(VENV)/tools: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group dev
	touch $@

$(VENV)/dev: $(VENV)/tools $(VENV)/installed
	touch $@

$(ORACLE_VENV)/installed: oracle/requirements.txt oracle/requirements-no-deps.txt
	$(PYTHON) -m venv $(ORACLE_VENV)
	$(ORACLE_VENV)/bin/python -m pip install --quiet -r oracle/requirements.txt
	$(ORACLE_VENV)/bin/python -m pip install --quiet --no-deps -r oracle/requirements-no-deps.txt
	touch $@
