"""The command at the top of a sample properties file, typed into a shell as it stands."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import QUICK_JVM, ROOT

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(90)]
NEWEST = Path(sys.prefix)
OLDEST = NEWEST / "oldest"  # see the Makefile
SITE_DEFAULTS = f"""
spark.dynamicAllocation.enabled  true
spark.driver.extraJavaOptions    {QUICK_JVM} -Dsite.option=kept
spark.ui.showConsoleProgress     true
"""
# It starts no context, so nothing looks for a cluster.
SCRIPT = """
import json
from pyspark.java_gateway import launch_gateway

jvm = launch_gateway().jvm
settings = {pair._1(): pair._2() for pair in jvm.SparkConf().getAll()}
print(json.dumps(settings | {"site.option": jvm.System.getProperty("site.option")}))
"""


def submit(folder, environment, name, text):
    """The driver's settings, after following the instructions in the properties `text`."""
    for path, content in {
        f"conf/{name}.properties": text,
        "site/spark-defaults.conf": SITE_DEFAULTS,
        "train.py": SCRIPT,
    }.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(content)
    command = "\n".join(re.findall(r"^#   +(.+)$", text, re.MULTILINE))
    assert command.startswith("spark-submit ")
    assert command.endswith(" train.py")
    command = command.replace(" train.py", " --master local train.py")  # the last one wins
    variables = {
        key: value for key, value in os.environ.items() if not key.startswith(("PYSPARK", "SPARK"))
    }
    variables |= {
        "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "SPARK_CONF_DIR": str(folder / "site"),
        "SPARK_LAUNCHER_OPTS": QUICK_JVM,
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    done = subprocess.run(
        command, shell=True, cwd=folder, env=variables, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("name", "environment"),
    [("local", OLDEST), ("standalone", NEWEST)],  # YARN and Kubernetes have suites of their own
    ids=["local", "standalone"],
)
def test_every_line_applies_and_the_sites_defaults_stay(tmp_path, name, environment):
    """With the optional lines switched on, among them a Python that only executors have."""
    text = (ROOT / "conf" / f"{name}.properties").read_text().replace("\n#spark.", "\nspark.")
    settings = submit(tmp_path, environment, name, text)

    assert settings["site.option"] == "kept"
    assert settings["spark.dynamicAllocation.enabled"] == "true"
    ours = dict(re.findall(r"^(spark\.\S+) +(.+)$", text, re.MULTILINE))
    assert ours["spark.ui.showConsoleProgress"] == "false"  # the site says otherwise
    ours.pop("spark.master", None)  # `submit` has changed it
    assert {key: settings.get(key) for key in ours} == ours
