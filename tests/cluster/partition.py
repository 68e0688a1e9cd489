"""A network partition between executors: `python -m tests.cluster.partition`, as root.

The driver and each executor have a network namespace. It needs iproute2 and nftables.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sparktrain as st
from benchmarks.namespaces import Host, network
from sparktrain import nn
from tests.cluster.standalone import Standalone
from tests.problems import bits, classes
from tests.runtime.fits import Recorder, frame, trainer

TIMEOUT = 5


class Partitions(Recorder):
    """Cuts the executors apart after the first epoch and, if it `heals`, only until a restart."""

    def __init__(self, hosts, heals):
        super().__init__()
        self.hosts, self.heals, self.cut_at = hosts, heals, None

    def on_epoch(self, entry):
        if entry["epoch"] == 1:
            rule = f"type filter hook input priority 0; ip saddr {self.hosts[2].address} drop;"
            self.nft(f"add table ip cut {{ chain input {{ {rule} }}; }}")
            self.cut_at = time.monotonic()

    def on_notice(self, message):
        print(f"  {time.monotonic() - self.cut_at:.1f} s: {message}")
        if self.heals:
            self.nft("flush ruleset")

    def nft(self, command):
        subprocess.run(self.hosts[1].command("nft", command), check=True, timeout=30)


def drive(hosts, folder):
    os.environ["SPARK_LOCAL_IP"] = hosts[0].address
    settings = {"spark.sparktrain.timeout": f"{TIMEOUT}s", "spark.log.level": "OFF"}
    with contextlib.ExitStack() as stack:
        spark = stack.enter_context(Standalone(stack, folder, hosts).session(settings))
        layers = nn.Sequential(nn.Linear(5, 20_000), nn.ReLU(), nn.Linear(20_000, 3))
        df, fitting = frame(spark, classes(4000)), trainer(layers, workers=4)

        def fit(*callbacks):
            return fitting.fit(df, epochs=3, batch_size=40, callbacks=callbacks, verbose=False)

        expected = fit()
        payload = 300 * sum(array.nbytes for array in expected.weights.values())
        sent = [host.bytes_sent() / payload for host in hosts[1:]]
        print(f"Each executor's link carried {min(sent):.2f} or more times the weights a step.")
        assert min(sent) > 0.9

        print("A partition that heals:")
        model = fit(Partitions(hosts, heals=True))
        assert model.history.events
        assert bits(model.weights) == bits(expected.weights)
        print("  The fit ended with the same bits.\nA partition that lasts:")
        try:
            fit(lasting := Partitions(hosts, heals=False))
        except st.ClusterError as error:
            seconds = time.monotonic() - lasting.cut_at
            print(f"  {seconds:.1f} s: {error}")
            assert seconds < 4 * (2 * TIMEOUT + 10)
        else:
            raise AssertionError("The fit crossed a partition.")


if __name__ == "__main__":
    if sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            drive([Host(*word.split("=")) for word in sys.argv[1:]], Path(scratch))
    else:
        with network(3) as machines:
            words = (f"{host.namespace}={host.address}" for host in machines)
            command = machines[0].command(sys.executable, "-m", __spec__.name, *words)
            sys.exit(subprocess.run(command, timeout=600).returncode)
