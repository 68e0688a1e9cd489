KUBERNETES := $(VENV)/kubernetes
# pytest is process 1 of namespaces of its own. However it ends, the kernel then ends all that it
# started and removes every interface and mount, and no packet can leave the machine meanwhile.
KUBERNETES_PYTEST := KUBERNETES_BIN='$(abspath $(KUBERNETES))/bin' \
  unshare --net --pid --mount-proc --fork --kill-child $(BIN)/pytest tests/kubernetes

.PHONY: test-kubernetes test-kubernetes-short kubernetes-host

test-kubernetes test-kubernetes-short: kubernetes-host $(VENV)/.test $(VENV)/.kernels \
  $(KUBERNETES)/.servers | java

test-kubernetes:
	$(KUBERNETES_PYTEST) -m cluster

test-kubernetes-short:
	$(KUBERNETES_PYTEST) -m cluster -k test_client_mode

kubernetes-host:
	@for need in ip:iproute2 ss:iproute2 unshare:util-linux nsenter:util-linux mount:mount; do \
	  command -v $${need%:*} >/dev/null || { echo "The Kubernetes tests need Linux and" \
	    "'$${need%:*}', which is not on PATH. Install $${need#*:}." >&2; exit 1; }; \
	done
	@unshare --net --pid --mount-proc --fork true 2>/dev/null || { echo "The Kubernetes tests" \
	  "make namespaces, which this user may not. Run them as root (in a container, a" \
	  "privileged one)." >&2; exit 1; }

$(KUBERNETES)/.servers: | kubernetes-host $(BIN)/pip
	@command -v micromamba >/dev/null || { echo "The Kubernetes tests install kube-apiserver" \
	  "and etcd with 'micromamba', which is not on PATH. Install it." >&2; exit 1; }
	rm -rf $(KUBERNETES)
	micromamba create --quiet --yes --prefix $(abspath $(KUBERNETES)) --override-channels \
	  --channel conda-forge 'kubernetes-server=1.34' 'etcd>=3.4'
	@touch $@
