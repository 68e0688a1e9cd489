"""A stand-in for the kubelet, and for the little that pods need of the scheduler and of DNS.

It runs each pod's one container, and writes the pod's status. It enforces no limit on memory or
cores, and no network policy.
"""

import contextlib
import functools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.kubernetes.containers import Container, writable
from tests.kubernetes.control_plane import NAMESPACE
from tests.kubernetes.images import ENTRY_POINT, ENVIRONMENT, build_images

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_TICK = 0.2


class _StoppedError(Exception):
    """The kubelet is closing."""


class Kubelet:
    """It gives each pod a thread.

    Attributes:
        pods: Every pod that it has seen, by name, as the API server last showed it.
        containers: Their containers, by the same names.
        signals: A folder that every container can read as /signals.
    """

    def __init__(self, api, folder):
        self.pods, self.containers, self.signals = {}, {}, writable(folder / "signals")
        self._api, self._folder, self._images = api, folder, build_images(folder / "images")
        self._present, self._out_of_memory, self._stopped = set(), set(), threading.Event()
        self._threads = ThreadPoolExecutor(64)
        self._jobs = [self._threads.submit(self._follow_pods)]

    def close(self):
        self._stopped.set()
        self._threads.shutdown()

    def check(self):
        """Raise whatever has gone wrong on one of its threads."""
        for job in self._jobs:
            if job.done():
                job.result()

    def claim(self, name):
        """The folder behind a persistent volume claim."""
        return writable(self._folder / "claims" / name)

    def kill_for_memory(self, name):
        """Do and report what follows when a container passes its limit."""
        self._out_of_memory.add(name)
        self.containers[name].signal(signal.SIGKILL)

    def _follow_pods(self):
        while not self._stopped.wait(_TICK):
            listed = self._api.request("GET", "pods")["items"]
            pods = {pod["metadata"]["name"]: pod for pod in listed}
            new = pods.keys() - self.pods.keys()
            self.pods, self._present = self.pods | pods, set(pods)
            self._jobs += [self._threads.submit(self._run, name) for name in new]

    def _run(self, name):
        """A pod's whole life."""
        # The API server gives a grace period only to a pod that is on a node.
        binding = {"metadata": {"name": name}, "target": {"name": "node"}}
        try:
            self._api.request("POST", f"pods/{name}/binding", binding)
        except RuntimeError:
            self._wait(lambda: self._is_deleted(name))  # the one reason for a refusal
            return
        container = Container(name, self._folder / "pods" / name)
        with contextlib.suppress(_StoppedError):
            if self._start(self.pods[name]["spec"], container):
                self._supervise(name, container)
            self._wait(lambda: self._is_deleted(name))
            self._api.request("DELETE", f"pods/{name}?gracePeriodSeconds=0")

    def _start(self, pod, container):
        (spec,) = pod["containers"]
        sources = {one["name"]: self._volume(one, container) for one in pod.get("volumes", ())}
        if self._is_deleted(container.name):
            return False
        volumes = {one["mountPath"]: sources[one["name"]] for one in spec.get("volumeMounts", ())}
        layers = self._images[spec["image"]] | {"/signals": self.signals}
        if account := pod.get("serviceAccountName"):
            layers[ACCOUNT] = self._credentials(account, container)
        fields = {"status.podIP": container.address, "metadata.name": container.name}
        environment = ENVIRONMENT | {
            one["name"]: fields[one["valueFrom"]["fieldRef"]["fieldPath"]]
            if "valueFrom" in one
            else one.get("value", "")
            for one in spec.get("env", ())
        }
        self.containers = self.containers | {container.name: container}
        container.start([*ENTRY_POINT, *spec["args"]], environment, layers, volumes, self._hosts())
        return True

    def _supervise(self, name, container):
        def has_ended():
            return container.exit_code() is not None

        try:
            self._report(name, "Running", {"running": {}})
            self._wait(lambda: has_ended() or self._is_deleted(name))
            if not has_ended() and name in self._present:
                self._end_gracefully(self.pods[name], container)
        finally:
            while not has_ended():
                container.signal(signal.SIGKILL)
                time.sleep(0.05)
        code = container.exit_code()
        state = {"exitCode": code, "reason": "Error" if code else "Completed"}
        if name in self._out_of_memory:
            state = {"exitCode": 137, "reason": "OOMKilled"}
        self._report(name, "Failed" if state["exitCode"] else "Succeeded", {"terminated": state})
        container.unplug()

    def _end_gracefully(self, pod, container):
        deadline = time.monotonic() + pod["metadata"]["deletionGracePeriodSeconds"]
        if hook := pod["spec"]["containers"][0].get("lifecycle", {}).get("preStop"):
            running = container.execute(hook["exec"]["command"])
            self._wait(lambda: running.poll() is not None or time.monotonic() > deadline)
        container.signal(signal.SIGTERM)
        self._wait(lambda: container.exit_code() is not None or time.monotonic() > deadline)

    def _report(self, name, phase, state):
        spec, address = self.pods[name]["spec"]["containers"][0], self.containers[name].address
        container = {"name": spec["name"], "image": spec["image"], "state": state}
        container["ready"] = phase == "Running"
        status = {"phase": phase, "podIP": address, "containerStatuses": [container]}
        self._api.request("PATCH", f"pods/{name}/status", {"status": status})

    def _volume(self, volume, container):
        if claim := volume.get("persistentVolumeClaim"):
            return self.claim(claim["claimName"])
        folder = writable(container.folder / "volumes" / volume["name"])
        if source := volume.get("configMap"):  # Spark creates the driver's after its pod
            fetch = functools.partial(self._api.request, "GET", f"configmaps/{source['name']}")
            self._wait(lambda: fetch() or self._is_deleted(container.name))
            for name, text in (fetch() or {}).get("data", {}).items():
                (folder / name).write_text(text)
        else:
            assert "emptyDir" in volume, f"The stand-in knows no such volume: {volume}"
        return folder

    def _credentials(self, account, container):
        folder = writable(container.folder / "account")
        (folder / "token").write_text(self._api.token_of(account))
        (folder / "ca.crt").write_text(self._api.certificate.read_text())
        return folder

    def _hosts(self):
        """The name of each headless service, with the address of the pod that it selects."""
        return {
            f"{service['metadata']['name']}.{NAMESPACE}.svc": container.address
            for service in self._api.request("GET", "services")["items"]
            for name, container in self.containers.items()
            if service["spec"]["selector"].items()
            <= self.pods[name]["metadata"].get("labels", {}).items()
        }

    def _is_deleted(self, name):
        return name not in self._present or "deletionTimestamp" in self.pods[name]["metadata"]

    def _wait(self, condition):
        while not condition():
            if self._stopped.wait(_TICK):
                raise _StoppedError
