"""Submitting image/train.py as conf/kubernetes.properties says, and following what it does."""

import json
import re
import time

import numpy as np

from tests.conftest import ROOT
from tests.kubernetes.control_plane import NAMESPACE, URL
from tests.kubernetes.image import train
from tests.kubernetes.images import DRIVER_IMAGE
from tests.kubernetes.kubelet import ACCOUNT

PROPERTIES = (ROOT / "conf/kubernetes.properties").read_text()
_SECONDS = 480
_NOISE = re.compile(r"^(\tat .*|\S+ \S+ INFO .*)?\n", re.M)


def switched_on(*prefixes):
    """The properties, without the # before the optional lines that begin so."""
    return re.sub(f"^#(?={'|'.join(map(re.escape, prefixes))})", "", PROPERTIES, flags=re.M)


def settings_in(properties):
    return dict(re.findall(r"^(spark\.\S+) +(.+)$", properties, re.M))


def assert_like_a_calm_local_fit(weights):
    calm = train.fit(train.rows()).weights
    assert weights.keys() == calm.keys()
    for name, array in calm.items():
        np.testing.assert_allclose(weights[name], array, rtol=0, atol=1e-9)


def kinds(outcome):
    assert "error" not in outcome, outcome["error"]
    return [event["kind"] for event in outcome["events"]]


class Application:
    """`spark-submit` runs in a pod called `name`, which in deploy mode client is the driver's."""

    def __init__(self, api, kubelet, name, mode, properties, scenarios, site=None):
        self._api, self._kubelet, self._name = api, kubelet, name
        self._earlier = set(kubelet.pods)
        command = "\n".join(re.findall(r"^#   +(.+)$", properties, re.M))
        command = command.replace("https://HOST:6443", URL).removesuffix("train.py")
        command += f"--deploy-mode {mode} local:///opt/app/train.py {' '.join(scenarios)}"
        defaults = _site_defaults(name, mode) | (site or {})
        files = {
            "kubernetes.properties": properties,
            "spark-defaults.conf": "".join(f"{key} {value}\n" for key, value in defaults.items()),
        }
        if mode == "client":  # executors can't resolve a pod's host name
            command = command.replace("spark-submit", "spark-submit -c spark.driver.host=$POD_IP")
        api.request("POST", "configmaps", {"metadata": {"name": name}, "data": files})
        api.request("POST", "pods", _submitting_pod(name, command))
        self.driver = name if mode == "client" else f"{name}-driver"

    def wait(self, condition):
        """Return its first true value. It fails with the logs, and at once if the driver has."""
        deadline = time.monotonic() + _SECONDS
        while True:
            self._kubelet.check()
            is_over = self.phase(self._name) == "Failed" or self.phase() in ("Failed", "Succeeded")
            if value := condition():
                return value
            assert not is_over and time.monotonic() < deadline, self._logs()
            time.sleep(0.1)

    def phase(self, pod=None):
        return self._kubelet.pods.get(pod or self.driver, {}).get("status", {}).get("phase")

    def said(self, scenario, key, pod=None):
        """The values that the program has printed under this key, by default on the driver."""
        container = self._kubelet.containers.get(pod or self.driver)
        lines = (
            re.findall(f"^@{scenario} (.+)\n", container.log.read_text(), re.M) if container else ()
        )
        return [facts[key] for facts in map(json.loads, lines) if key in facts]

    def executors(self):
        """The names of all the executors' pods that it has had, oldest first."""
        names = self._kubelet.pods.keys() - self._earlier
        return sorted((name for name in names if "-exec-" in name), key=lambda x: (len(x), x))

    def training(self, scenario):
        """Wait until the fit has an epoch behind it, and return the pods that have had ranks."""
        self.wait(lambda: self.said(scenario, "epoch") or self.said(scenario, "outcome"))
        assert not self.said(scenario, "outcome"), self._logs()
        return self.with_ranks(scenario)

    def with_ranks(self, scenario):
        return [pod for pod in self.executors() if self.said(scenario, "rank", pod)]

    def executors_left(self):
        listed = self._api.request("GET", "pods?labelSelector=spark-role=executor")["items"]
        return [pod["metadata"]["name"] for pod in listed]

    def notice(self, scenario, pattern):
        self.wait(lambda: any(re.search(pattern, one) for one in self.said(scenario, "notice")))

    def stop(self):
        """Let the program end, which it must do well."""
        (self._kubelet.signals / "stop").touch()
        self.wait(lambda: self.phase() == "Succeeded")

    def finish(self, scenario):
        """Let the fit run at full speed, and return its weights and events, or its error."""
        (self._kubelet.signals / scenario).touch()
        return self.wait(lambda: self.said(scenario, "outcome"))[0]

    def delete(self, pod):
        """As `kubectl delete pod` does."""
        assert self._api.request("DELETE", f"pods/{pod}")

    def close(self):
        for pod in self._api.request("GET", "pods")["items"]:
            self._api.request("DELETE", f"pods/{pod['metadata']['name']}?gracePeriodSeconds=0")
        for path in self._kubelet.signals.iterdir():
            path.unlink()

    def _logs(self):
        return "\n".join(
            f"--- {container.log}\n{_NOISE.sub('', container.log.read_text())[-2000:]}"
            for name, container in self._kubelet.containers.items()
            if name not in self._earlier
        )


def _site_defaults(name, mode):
    """What is particular to this cluster, and so is not in the properties."""
    prefix = "spark.kubernetes.authenticate"
    defaults = {
        "spark.kubernetes.namespace": NAMESPACE,
        "spark.kubernetes.driver.master": URL,
        "spark.kubernetes.driver.pod.name": name if mode == "client" else f"{name}-driver",
        "spark.kubernetes.submission.waitAppCompletion": "false",
        "spark.ui.enabled": "false",
        "spark.sparktrain.snapshotInterval": "200ms",
    }
    for client in (prefix, f"{prefix}.submission", f"{prefix}.driver.mounted"):
        defaults[f"{client}.oauthTokenFile"] = f"{ACCOUNT}/token"
        defaults[f"{client}.caCertFile"] = f"{ACCOUNT}/ca.crt"
    for client in ("driver", "submission"):  # a busy machine needs more than the default 10 s
        for kind in ("request", "connection"):
            defaults[f"spark.kubernetes.{client}.{kind}Timeout"] = "120000"
    return defaults


def _submitting_pod(name, command):
    container = {
        "name": "submit",
        "image": DRIVER_IMAGE,
        "args": ["bash", "-c", command],
        "env": [
            {"name": "SPARK_CONF_DIR", "value": "/work/conf"},
            {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        ],
        "volumeMounts": [{"name": "conf", "mountPath": "/work/conf"}],
    }
    spec = {
        "containers": [container],
        "volumes": [{"name": "conf", "configMap": {"name": name}}],
        "serviceAccountName": "spark",
        "restartPolicy": "Never",
    }
    return {"metadata": {"name": name}, "spec": spec}
