PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
ORACLE_VENV := .venv-oracle
ROUTERS_VENV := $(ORACLE_VENV)/routers
# Mooncake's conversation trace, which the real routers replay.
MOONCAKE ?= ../shared/traces/mooncake/conversation_trace.jsonl
SOURCES := pyproject.toml setup.py $(shell find src/kvreplay -type f -not -name '*.pyc')

.PHONY: demo install test lint bench schemas oracle routers launches proof clean
# Several rules install into the one environment.
.NOTPARALLEL:
# `make demo` installs without bytecode, so Python must be free to write it at first use.
unexport PYTHONDONTWRITEBYTECODE

demo: $(VENV)/runnable
	$(BIN)/kvreplay run traces/w600.jsonl --cache lru:64GB
	@echo
	@echo "Installed as $(BIN)/kvreplay: $$($(BIN)/kvreplay --version)."
	@test -e $(VENV)/installed || echo "For large traces, 'make install' compiles it: same results, much faster."

install: $(VENV)/installed
	@$(BIN)/kvreplay --version

test: $(VENV)/dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

bench: $(VENV)/installed
	$(BIN)/python benchmarks/run.py

schemas: $(VENV)/installed
	$(BIN)/python schemas/generate.py

oracle: routers launches proof $(ORACLE_VENV)/installed
	$(ORACLE_VENV)/bin/python -m oracle vllm tests/serving
	$(ORACLE_VENV)/bin/python -m oracle sglang tests/serving

routers: $(VENV)/dev $(ROUTERS_VENV)/installed
	$(ROUTERS_VENV)/bin/python -m oracle.routers $(BIN)/kvreplay $(MOONCAKE)

launches: $(VENV)/dev $(ROUTERS_VENV)/installed $(ORACLE_VENV)/installed
	$(ROUTERS_VENV)/bin/python -m oracle.launches $(BIN)/kvreplay $(ORACLE_VENV)/bin/python $(MOONCAKE)

proof: $(VENV)/dev $(ROUTERS_VENV)/installed $(ORACLE_VENV)/installed
	KVREPLAY_INTERPRETED=1 $(ORACLE_VENV)/bin/python -m pip install --quiet .
	$(ROUTERS_VENV)/bin/python -m oracle.proof $(BIN)/kvreplay $(ORACLE_VENV)/bin/python

clean:
	rm -rf $(VENV) $(ORACLE_VENV) benchmarks/data

$(BIN)/python:
	@echo "Making a Python environment in $(VENV)."
	$(PYTHON) -m venv $(VENV)

# The demo's trace is too small to repay compiling, or byte-compiling modules that it never imports.
$(VENV)/runnable: $(SOURCES) | $(BIN)/python
	@echo "Installing kvreplay, interpreted, and its dependencies. This takes about half a minute."
	@rm -f $(VENV)/installed
	KVREPLAY_INTERPRETED=1 $(BIN)/python -m pip install --quiet --no-compile .
	@touch $@

# Not an editable install: the tests and the benchmarks run the compiled package, as users do.
$(VENV)/installed: $(SOURCES) | $(BIN)/python
	@echo "Compiling and installing kvreplay. This takes about a minute."
	$(BIN)/python -m pip install --quiet .
	@touch $@ $(VENV)/runnable

$(VENV)/tools: pyproject.toml | $(BIN)/python
	@echo "Installing the tools for development."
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

$(ROUTERS_VENV)/installed: oracle/requirements-routers.txt
	$(PYTHON) -m venv $(ROUTERS_VENV)
	$(ROUTERS_VENV)/bin/python -m pip install --quiet -r oracle/requirements-routers.txt
	touch $@
