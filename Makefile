PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
JAVA := $(if $(JAVA_HOME),$(JAVA_HOME)/bin/java,java)
# The tests compare with this release. Left to choose, pip may fetch gigabytes of CUDA libraries.
TORCH := torch==2.13.0

OLDEST := $(VENV)/oldest
OLDEST_PYTHON ?= $(PYTHON)
OLDEST_VERSIONS := 'pyspark==3.5.*' 'numpy==1.26.*' 'pyarrow==14.*' 'pandas==2.1.*'
CORE_TESTS := $(addprefix tests/runtime/test_,$(addsuffix .py,exactness failures fit \
  local_fit run shipping stage)) tests/data tests/fit tests/strategies tests/worker
# Ids, tables and text files use much of Arrow that the core doesn't.
TABLE_TESTS := tests/export tests/inference tests/tabular tests/files \
  --ignore=tests/export/test_trackers.py

# Hadoop's client for S3, which PySpark doesn't bring. Spark's launcher reads the variable.
S3A := $(VENV)/s3a
WITH_S3A := SPARK_DIST_CLASSPATH='$(abspath $(S3A))/*'

# Many tests wait for a deadline or for Spark, so it takes three at a time to fill two cores.
JOBS ?= 3
# .ci/run adds the short forms of YARN and Kubernetes, which need more of a machine.
PLATFORM_SUITES ?=
# The longest come first, so that all end at about the same time.
SUITES := test-slow test-setups test-connect test-oldest $(PLATFORM_SUITES) test-standalone \
  test-oldest-tables test-twins
SOAKS := soak-sizes soak-faults soak-pretrained soak-builds soak-sweeps
WITH_OLDEST := -m 'oldest or not (slow or cluster or soak)'
CLASSES := $(VENV)/classes/.made

# Or else each process that a test starts would compile sparktrain and the tests again.
unexport PYTHONDONTWRITEBYTECODE

# With these and the core tests of the oldest libraries, the numpy twins do all that kernels do.
TWIN_TESTS := tests/nn tests/optim tests/collective/test_compiled_plan.py

.PHONY: demo test test-cluster $(SUITES) soak $(SOAKS) lint java

demo: $(VENV)/.demo | java
	@$(BIN)/sparktrain train --config conf/digits.toml --overwrite

test: lint $(VENV)/.kernels $(CLASSES)
	$(BIN)/pytest --numprocesses=$(JOBS) --dist=loadfile

# Only two at a time, since each may start several JVMs that must meet their deadlines.
test-cluster: $(VENV)/.cluster $(VENV)/.kernels $(CLASSES) $(OLDEST)/.test $(S3A)/.jars | java
	$(MAKE) --jobs=2 --keep-going $(SUITES)

test-slow: $(VENV)/.cluster | java
	$(BIN)/pytest -m slow

test-connect: $(VENV)/.cluster $(S3A)/.jars | java
	$(WITH_S3A) $(BIN)/pytest -m 'connect and not soak' tests/connect

test-twins: $(VENV)/.test
	$(BIN)/pytest --twins $(TWIN_TESTS)

test-standalone: $(VENV)/.cluster | java
	$(BIN)/pytest -m 'cluster and not soak' tests/cluster/test_standalone.py

test-setups: $(VENV)/.cluster $(OLDEST)/.test $(S3A)/.jars | java
	$(WITH_S3A) $(BIN)/pytest -m 'cluster and not soak' --ignore=tests/cluster/test_standalone.py

test-oldest: $(OLDEST)/.test | java
	$(OLDEST)/bin/pytest --twins $(WITH_OLDEST) $(CORE_TESTS)

test-oldest-tables: $(OLDEST)/.test | java
	$(OLDEST)/bin/pytest $(WITH_OLDEST) tests/kernels tests/runtime/test_kernels.py \
	  tests/state/test_in_spark.py $(TABLE_TESTS)

soak: $(SOAKS)

soak-sizes: $(VENV)/.cluster $(VENV)/.kernels $(OLDEST)/.test | java
	$(BIN)/pytest -m soak tests/connect
	$(BIN)/pytest -m soak tests/cluster/test_sizes.py tests/cluster/test_state.py \
	  -k 'not (600_mebibytes and cache)'
	$(OLDEST)/bin/pytest -m soak tests/cluster/test_sizes.py -k '(600_mebibytes and cache) or classes'

soak-faults: $(VENV)/.kernels | java
	$(BIN)/pytest -m soak $(patsubst %,tests/cluster/test_%.py,changing chaos elastic standalone)
	$(BIN)/pytest -m soak tests/state

soak-pretrained: $(VENV)/.cluster $(VENV)/.kernels | java
	$(BIN)/pytest -m soak tests/cluster/test_pretrained.py

soak-builds: $(VENV)/.cluster | java
	$(BIN)/pytest -m soak tests/kernels tests/cluster/test_install.py tests/cluster/test_serving.py

soak-sweeps: $(VENV)/.kernels | java
	$(BIN)/pytest -m soak tests/data tests/inference tests/ml tests/strategies

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

-include tests/yarn/targets.mk tests/kubernetes/targets.mk

java:
	$(if $(shell "$(JAVA)" -version >/dev/null 2>&1 && echo found),@:,$(error \
	  Spark needs Java 17, but '$(JAVA)' does not run. Install it, or set JAVA_HOME))

$(BIN)/pip: | java
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[spark]'
	@touch $@

$(VENV)/.test: pyproject.toml Makefile | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check '$(TORCH)'
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[test]'
	@touch $@ $(VENV)/.kernels

# An install compiles them too, so this has work only once their sources have changed.
$(VENV)/.kernels: $(wildcard sparktrain/kernels/c/*) | $(VENV)/.test
	$(BIN)/python -m sparktrain.kernels
	@touch $@

# It only saves time, so a Java that can't write it is no error.
$(CLASSES): $(VENV)/.test | $(VENV)/.kernels java
	@mkdir -p $(@D)
	-$(BIN)/python -m tests.class_archive
	@touch $@

$(VENV)/.cluster: $(VENV)/.test
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[test-cluster]'
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --upgrade \
	  --target $(VENV)/pandas3 'pandas==3.*'
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --upgrade \
	  --target $(VENV)/client "pyspark-client==$$($(BIN)/python -c \
	    'import importlib.metadata as m; print(m.version("pyspark"))')"
	@touch $@

# Spark has its own copies of the libraries that are left out.
$(S3A)/.jars: tests/cluster/s3a.pom.xml $(VENV)/.test | java
	rm -rf $(S3A)
	mvn --batch-mode --quiet --file $< dependency:copy-dependencies \
	  -Dhadoop.version=$$(basename $(VENV)/lib/*/site-packages/pyspark/jars/hadoop-client-api-* .jar \
	    | sed 's/.*-//') \
	  -DexcludeGroupIds=io.netty,org.slf4j,org.apache.httpcomponents,commons-codec,commons-logging \
	  -DoutputDirectory=$(abspath $(S3A))
	@touch $@

$(OLDEST)/.test: pyproject.toml Makefile | $(BIN)/pip
	$(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --disable-pip-version-check --editable . $(OLDEST_VERSIONS) \
	  hypothesis psutil pytest pytest-timeout setuptools threadpoolctl
	@touch $@
