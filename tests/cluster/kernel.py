"""A real Jupyter kernel, driven as a notebook would."""

import contextlib
import os
import tempfile

import psutil
from jupyter_client import KernelManager

from tests.cluster.standalone import kill_tree

_SILENCE_SECONDS = 120


class Kernel:
    def __init__(self, manager, client):
        self.interrupt, self._client = manager.interrupt_kernel, client

    def outputs(self, code):
        """Run a cell, and yield the type and content of each output as it arrives."""
        request = self._client.execute(code, stop_on_error=False)
        while True:
            message = self._client.get_iopub_msg(timeout=_SILENCE_SECONDS)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request or kind == "execute_input":
                continue
            if kind != "status":
                yield kind, content
            elif content["execution_state"] == "idle":
                return

    def run(self, code):
        """What the cell shows in the end: a mapping of MIME types for each output."""
        shown = {}
        for at, (kind, content) in enumerate(self.outputs(code)):
            assert kind != "error", "\n".join(content["traceback"])
            if "data" in content:
                shown[content.get("transient", {}).get("display_id", at)] = content["data"]
        return list(shown.values())

    def value(self, expression):
        return self.run(expression)[-1]["text/plain"]


@contextlib.contextmanager
def started(folder):
    with tempfile.TemporaryDirectory() as scratch:
        manager = KernelManager(ip="127.0.0.1")
        manager.start_kernel(
            cwd=folder, env=os.environ | {"IPYTHONDIR": scratch, "TMPDIR": scratch}
        )
        process, client = psutil.Process(manager.provisioner.pid), manager.blocking_client()
        try:
            client.start_channels()
            client.wait_for_ready(_SILENCE_SECONDS)
            yield Kernel(manager, client)
        finally:
            client.stop_channels()
            kill_tree(process)
            manager.shutdown_kernel(now=True)
