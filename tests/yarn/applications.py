"""Submitting `train.py` as conf/yarn.properties says, and having it do one thing after another."""

import contextlib
import itertools
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import py4j
import pyspark

from tests.conftest import ROOT
from tests.yarn.hadoop import wait_for

PROPERTIES = (ROOT / "conf" / "yarn.properties").read_text()
# The optional lines, by what they are for.
FIREWALL = ("spark.sparktrain.portRange",)
ENVIRONMENT = "spark.yarn.dist.archives", "spark.pyspark.python"
CLIENT = ("spark.pyspark.driver.python",)
DYNAMIC = (
    "spark.dynamicAllocation.enabled",
    "spark.dynamicAllocation.shuffleTracking.enabled",
    "spark.shuffle.service.enabled",
    "spark.decommission.enabled",
)
SITE_DEFAULTS = f"""
spark.yarn.jars                             local:{Path(pyspark.__file__).parent}/jars/*
spark.ui.enabled                            false
spark.yarn.scheduler.heartbeat.interval-ms  500ms
"""


def properties(*switched_on, without=()):
    """The file, as a user would have edited it."""
    text = PROPERTIES
    for name in switched_on:
        assert f"\n#{name} " in text
        text = text.replace(f"\n#{name} ", f"\n{name} ")
    for name in without:
        assert f"\n{name} " in text
        text = text.replace(f"\n{name} ", f"\n#{name} ")
    return text


class Application:
    """`with Application(...) as application: application.call("fit", ...)` runs `train.fit`."""

    def __init__(self, hadoop, folder, text, environment, *options, checks_virtual_memory=True):
        hadoop.start_nodes(checks_virtual_memory=checks_virtual_memory)
        self.hadoop, self.folder, self.id = hadoop, folder, None
        self._numbers = itertools.count()
        for name, content in {
            "conf/yarn.properties": text,
            "site/spark-defaults.conf": SITE_DEFAULTS,
        }.items():
            (folder / name).parent.mkdir()
            (folder / name).write_text(content)
        if environment:
            (folder / "environment.tar.gz").symlink_to(environment)
        shutil.copy(Path(__file__).with_name("train.py"), folder)
        # For a driver in this folder. Spark would pass PYTHONPATH on to the executors.
        (folder / "sparktrain").symlink_to(ROOT / "sparktrain")
        for package in (pyspark, py4j):
            (folder / "site" / package.__name__).symlink_to(Path(package.__file__).parent)
        (command,) = re.findall(r"^#   (spark-submit .+) train\.py$", text, re.MULTILINE)
        self._command = " ".join([command, *options, "train.py", str(folder)])

    def __enter__(self):
        variables = self.hadoop.variables | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "SPARK_CONF_DIR": str(self.folder / "site"),
            # The nodes have Spark. Each worker would otherwise compile PySpark from its zip.
            "PYSPARK_ARCHIVES_PATH": f"local:{self.folder / 'site'}",
            "SPARK_LOCAL_DIRS": str(self.folder),
        }
        with (self.folder / "submit.log").open("w") as log:
            self._submit = subprocess.Popen(
                self._command,
                shell=True,
                cwd=self.folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            self.id = self.call("application_id")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        """However it has fared, the next application finds the cluster empty."""
        site = str(self.folder / "site")
        self.hadoop.kill(lambda variables: variables.get("SPARK_CONF_DIR") == site)
        self._submit.wait()
        for one in self.hadoop.ask("apps?states=ACCEPTED,RUNNING")["apps"].get("app", ()):
            self.hadoop.ask(f"apps/{one['id']}/state", {"state": "KILLED"}, "PUT")

    def start(self, function, *arguments, **keywords):
        """Return a function that waits for the result, or raises the error."""
        number = next(self._numbers)
        draft, reply = self.folder / "draft", self.folder / f"{number}.reply"
        draft.write_bytes(pickle.dumps((function, arguments, keywords)))
        draft.rename(reply.with_suffix(".request"))

        def result():
            self.wait_for(reply.exists, function)
            value, error = pickle.loads(reply.read_bytes())
            if error:
                print(value)
                raise error
            return value

        result.is_ready = reply.exists
        return result

    def call(self, function, *arguments, **keywords):
        return self.start(function, *arguments, **keywords)()

    @contextlib.contextmanager
    def crawling_fit(self, name, **options):
        """A fit that crawls in its second epoch, until the `with` ends.

        Yields:
            Where its first rank runs, and the function that gives its result.
        """
        folder = self.folder / name
        folder.mkdir()
        result = self.start("fit", crawls_in=str(folder), **options)
        try:
            self.wait_for(lambda: (folder / "rank").exists() or result.is_ready(), "a rank")
            assert not result.is_ready(), result()
            yield json.loads((folder / "rank").read_text()), result
        finally:
            (folder / "go").touch()

    def finish(self):
        """Let the script end, and return the exit code of spark-submit."""
        (self.folder / "end").touch()
        return self._submit.wait(180)

    def report(self):
        return self.hadoop.ask(f"apps/{self.id}")["app"]

    def attempts(self):
        return self.hadoop.ask(f"apps/{self.id}/appattempts")["appAttempts"]["appAttempt"]

    def losses(self):
        """Spark's reason for the end of each executor that has gone."""
        return [reason for reason in self.call("executors").values() if reason]

    def wait_for(self, condition, what):
        def holds():
            assert self._submit.poll() is None, f"spark-submit has ended.\n{self._log_tail()}"
            return condition()

        try:
            return wait_for(holds, what, 240)
        except TimeoutError as error:
            raise TimeoutError(f"{error}\n{self._log_tail()}") from None

    def _log_tail(self):
        tail = (self.folder / "submit.log").read_text(errors="replace")[-4000:]
        return f"{tail}\nThe containers' logs are in {self.hadoop.folder}."
