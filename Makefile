PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
JAVA := $(if $(JAVA_HOME),$(JAVA_HOME)/bin/java,java)
# The tests compare with this release. Left to choose, pip may fetch gigabytes of CUDA libraries.
TORCH := torch==2.13.0

.PHONY: demo test test-cluster lint java

demo: $(VENV)/.demo | java
	@$(BIN)/python examples/digits.py

test: lint
	$(BIN)/pytest

test-cluster: $(VENV)/.test | java
	$(BIN)/pytest -m cluster

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

java:
	$(if $(shell "$(JAVA)" -version >/dev/null 2>&1 && echo found),@:,$(error \
	  Spark needs Java 17, but '$(JAVA)' does not run. Install it, or set JAVA_HOME))

$(BIN)/pip: | java
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[demo]'
	@touch $@

$(VENV)/.test: pyproject.toml Makefile | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check '$(TORCH)'
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[test]'
	@touch $@
