import contextlib
import functools
import signal

import pytest

from tests.kubernetes.applications import Application
from tests.kubernetes.containers import make_network
from tests.kubernetes.control_plane import ControlPlane
from tests.kubernetes.kubelet import Kubelet


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    make_network()
    for number in (signal.SIGTERM, signal.SIGHUP):  # which process 1 would otherwise ignore
        signal.signal(number, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        plane = ControlPlane(stack, tmp_path_factory.mktemp("control-plane"))
        resources = "pods services configmaps persistentvolumeclaims networkpolicies"
        plane.add_account("spark", resources.split())
        yield plane


@pytest.fixture(scope="session")
def kubelet(api, tmp_path_factory):
    with contextlib.closing(Kubelet(api, tmp_path_factory.mktemp("node"))) as node:
        yield node


@pytest.fixture(scope="session")
def submit(api, kubelet):
    """`with submit(name, mode, properties, scenarios) as application:`"""
    start = functools.partial(Application, api, kubelet)
    return lambda *arguments: contextlib.closing(start(*arguments))
