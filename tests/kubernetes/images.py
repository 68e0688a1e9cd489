"""What the two images of conf/kubernetes.properties hold, as paths there and paths here."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.conftest import QUICK_JVM, ROOT

EXECUTOR_IMAGE = "registry.example.com/spark-py"
DRIVER_IMAGE = "registry.example.com/spark-py-sparktrain"
ENTRY_POINT = "bash", "/opt/entrypoint.sh"

_HERE, _INSTALLED = Path(__file__).parent, Path(sysconfig.get_path("platlib"))
_JAVA = Path(os.environ.get("JAVA_HOME") or Path(shutil.which("java")).resolve().parents[1])
_UNVERIFIED = "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"  # starts sooner
ENVIRONMENT = {
    "PATH": "/opt/python/bin:/opt/spark/bin:/usr/bin:/bin",
    "SPARK_HOME": "/opt/spark",
    "SPARK_SCALA_VERSION": "2.13",
    "JAVA_HOME": "/opt/java",
    "JAVA_TOOL_OPTIONS": f"{QUICK_JVM} -XX:+UseSerialGC {_UNVERIFIED}",
    # Spark is given the server and the credentials, and its client must look for no others.
    "KUBERNETES_AUTH_TRYKUBECONFIG": "false",
    "KUBERNETES_AUTH_TRYSERVICEACCOUNT": "false",
}


def build_images(folder):
    system = [Path(name) for name in ("/usr", "/bin", "/lib", "/lib64", "/etc", sys.base_prefix)]
    common = {str(path): path for path in system if path.exists()} | {
        "/opt/java": _JAVA,
        "/opt/spark/bin": _INSTALLED / "pyspark/bin",
        "/opt/spark/jars": _INSTALLED / "pyspark/jars",
        "/opt/entrypoint.sh": _HERE / "image/entrypoint.sh",
        "/opt/decom.sh": _HERE / "image/decom.sh",
    }
    # Pods can't store bytecode, and would each spend seconds compiling. So this import stores it,
    # and they get PySpark as a package instead of Spark's pyspark.zip, which has none.
    subprocess.run([sys.executable, "-c", "import pandas, pyspark.sql, pyspark.worker"], check=True)
    executor = _installed("numpy", "pyarrow", "pyspark", "py4j")
    driver = [*executor, ROOT / "sparktrain"]
    driver += _installed("cloudpickle", "dateutil", "pandas", "pytz", "six", "tqdm")
    return {
        EXECUTOR_IMAGE: common | _python(folder / "executor", executor),
        DRIVER_IMAGE: common
        | _python(folder / "driver", driver)
        | {"/opt/app/train.py": _HERE / "image/train.py"},
    }


def _installed(*packages):
    return [path for package in packages for path in _INSTALLED.glob(f"{package}*")]


def _python(folder, packages):
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for path in packages:  # something to mount it on
        (Path.mkdir if path.is_dir() else Path.touch)(site / path.name)
    inside = f"/opt/python/{site.relative_to(folder)}"
    return {"/opt/python": folder} | {f"{inside}/{path.name}": path for path in packages}
