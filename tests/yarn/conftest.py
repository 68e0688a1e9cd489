import shutil
import signal

import pytest

from tests.yarn import environments, train
from tests.yarn.hadoop import JARS, Hadoop


@pytest.fixture(scope="session")
def hadoop(tmp_path_factory):
    if not JARS.is_dir():
        pytest.exit(f"Hadoop's servers are not in {JARS}. `make test-yarn` fetches them.", 1)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that these stop the servers too
        signal.signal(number, signal.default_int_handler)
    cluster = Hadoop(tmp_path_factory.mktemp("hadoop"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


def packed(tmp_path_factory, *, with_sparktrain):
    folder = tmp_path_factory.mktemp("packed")
    try:
        yield environments.pack(folder, with_sparktrain=with_sparktrain)
    finally:
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def bare_environment(tmp_path_factory):
    """It has numpy and pyarrow, and nothing else."""
    yield from packed(tmp_path_factory, with_sparktrain=False)


@pytest.fixture(scope="session")
def driver_environment(tmp_path_factory):
    yield from packed(tmp_path_factory, with_sparktrain=True)


@pytest.fixture(scope="session")
def calm():
    """The weights of the usual fit on one worker, without Spark."""
    return train.fit(None, workers=1)["weights"]
