# Real YARN and HDFS on loopback. docs/yarn.md says what these tests cover.
HADOOP := $(VENV)/hadoop
ON_YARN := $(BIN)/pytest -m cluster tests/yarn

.PHONY: test-yarn test-yarn-short yarn-machine

test-yarn: $(VENV)/.test $(VENV)/.kernels $(HADOOP)/.jars | yarn-machine
	$(ON_YARN)

test-yarn-short: $(VENV)/.test $(VENV)/.kernels $(HADOOP)/.jars | yarn-machine
	$(ON_YARN)/test_client.py -k 'hdfs_paths or numpy_and_pyarrow or killed_container'

yarn-machine: | java
	@test "$$(uname)" = Linux || { \
	  echo "The YARN tests need Linux, since YARN measures containers in /proc." >&2; exit 1; }
	@for program in bash gzip setsid tar; do command -v $$program >/dev/null || { \
	  echo "YARN needs $$program to start a container. Install it." >&2; exit 1; }; done
	@awk '/^MemTotal/ {exit $$2 < 6 * 2^20}' /proc/meminfo || { \
	  echo "The YARN tests need 6 GiB of memory." >&2; exit 1; }

$(HADOOP)/.jars: tests/yarn/hadoop.pom.xml $(VENV)/.test | yarn-machine
	@command -v mvn >/dev/null || { \
	  echo "The YARN tests need Maven (mvn) to fetch Hadoop's servers. Install it." >&2; exit 1; }
	rm -rf $(HADOOP)
	mvn --batch-mode --quiet --file $< dependency:copy-dependencies -DincludeScope=runtime \
	  -Dhadoop.version=$$(basename $(VENV)/lib/*/site-packages/pyspark/jars/hadoop-client-api-* .jar \
	    | sed 's/.*-//') \
	  -DoutputDirectory=$(abspath $(HADOOP))/jars
	@touch $@
