import contextlib
import gc
import os
import resource
import sys
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from sparktrain.kernels import library
from tests.state import treat_as_large

ROOT = Path(__file__).parent.parent
# For short jobs. The first option shrinks the code cache to 48 MB, and a JVM that fills it dies.
QUICK_JVM = PLAIN_JVM = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m"
CLASS_ARCHIVE = Path(sys.prefix, "classes", "spark.jsa")  # see class_archive.py
if CLASS_ARCHIVE.exists():
    QUICK_JVM += f" -XX:SharedArchiveFile={CLASS_ARCHIVE} -Xlog:disable"

# Tests talk over loopback only, and workers import the tests' own layers from the checkout.
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["PYSPARK_PYTHON"] = sys.executable
os.environ["PYTHONPATH"] = str(ROOT)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# It reaches every driver that a test starts, and halves the JVM's work on a short job.
os.environ.update(SPARK_SUBMIT_OPTS=QUICK_JVM, SPARK_LAUNCHER_OPTS=PLAIN_JVM)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--twins", action="store_true", help="run the numpy twins of the kernels")
    parser.addoption("--large", action="store_true", help="treat every state as a large one")


def pytest_configure(config):
    # On a cluster's edge node, these would send the tests' jobs and files there.
    for name in [
        "SPARK_HOME",
        "SPARK_CONF_DIR",
        "SPARK_REMOTE",
        "HADOOP_CONF_DIR",
        "YARN_CONF_DIR",
    ]:
        os.environ.pop(name, None)
    if config.getoption("large"):
        treat_as_large(pytest.MonkeyPatch())


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through torch, PySpark and every test


@pytest.fixture
def large(monkeypatch):
    """However small a state is, the ranks write it to files, and its model maps those."""
    treat_as_large(monkeypatch)


@pytest.fixture(scope="session")
def uses_kernels(pytestconfig):
    return not pytestconfig.getoption("twins")


@pytest.fixture(scope="session", autouse=True)
def path_of_workers(uses_kernels):
    """Workers without Spark run in this process, which no task has told to use the kernels."""
    library.require(uses_kernels)
    os.environ["SPARKTRAIN_SETTINGS"] = f"kernels={uses_kernels}"


@pytest.fixture(scope="session")
def spark(tmp_path_factory, uses_kernels):
    from pyspark.sql import SparkSession

    session = (
        SparkSession.builder.master("local[4]")
        .appName("hourly tests")
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.sql.shuffle.partitions", "4")
        .config("spark.sql.codegen.cache.maxEntries", "1000")  # tests repeat each other's queries
        .config("spark.sql.timeType.enabled", "true")  # for every session, whichever is active
        .config("spark.local.dir", str(tmp_path_factory.mktemp("scratch")))
        .config("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse")))
        .config("spark.driver.maxResultSize", "4m")  # so that every test shows how little returns
        .config("spark.python.daemon.module", "tests.warm_daemon")
        .config("spark.sparktrain.kernels", str(uses_kernels))
        .getOrCreate()
    )
    yield session
    session.stop()


@pytest.fixture
def configured(spark):
    """`with configured(timeout="3s"):` sets spark.sparktrain.* settings for a while."""

    @contextlib.contextmanager
    def configure(**values):
        for name, value in values.items():
            spark.conf.set(f"spark.sparktrain.{name}", str(value))
        try:
            yield
        finally:
            for name in values:
                spark.conf.unset(f"spark.sparktrain.{name}")

    return configure


@pytest.fixture
def full_disk(spark):
    """`with full_disk(nbytes):` makes the JVM's writes fail past that size of a file."""
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux")
    jvm = spark.sparkContext._jvm.java.lang.ProcessHandle.current().pid()

    @contextlib.contextmanager
    def limited(nbytes):
        before = resource.prlimit(jvm, resource.RLIMIT_FSIZE)
        resource.prlimit(jvm, resource.RLIMIT_FSIZE, (nbytes, before[1]))
        try:
            yield
        finally:
            resource.prlimit(jvm, resource.RLIMIT_FSIZE, before)

    return limited


@pytest.fixture(scope="session", params=["ring", "DistBelief"])
def strategy(request):
    """`strategy(workers=2)` is each strategy in turn, in its exact form."""
    import sparktrain as st

    return st.RingAllReduce if request.param == "ring" else partial(st.DistBelief, local_steps=1)


@pytest.fixture
def as_gpu(monkeypatch):
    """Workers without Spark are given a GPU, and the CPU stands in for it."""
    from sparktrain.worker.resources import Resources

    torch = pytest.importorskip("torch")
    monkeypatch.setattr("tests.offline.Resources", lambda: Resources(1, ("0",)))
    monkeypatch.setattr(
        "sparktrain.pytorch.devices.find_gpu", lambda offer: offer and torch.device("cpu")
    )


@pytest.fixture(params=["host", "the CPU as a GPU", "cuda"])
def device(request, monkeypatch):
    """Each place in turn for the weights of a worker without Spark."""
    from sparktrain.worker.resources import Resources

    if request.param == "cuda":
        if not pytest.importorskip("torch").cuda.is_available():
            pytest.skip("no GPU")
        monkeypatch.setattr("tests.offline.Resources", lambda: Resources(1, ("0",)))
    elif request.param != "host":
        request.getfixturevalue("as_gpu")
    return request.param


@pytest.fixture(scope="session")
def s3():
    """The `storage_options` of a local S3 server that has a "bucket"."""
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {
        "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "key": "dummy",
        "secret": "dummy",
        "client_kwargs": {"region_name": "eu-west-1"},
    }
    s3fs.S3FileSystem(**options).mkdir("bucket")
    yield options
    server.stop()


@pytest.fixture(params=["files", "cache"])
def store(request, monkeypatch):
    """Each place for staged rows in turn. Left alone, a local Spark never takes a cluster's."""
    monkeypatch.setattr("sparktrain.runtime.base.Platform.shares_disk", request.param == "files")
    return request.param
