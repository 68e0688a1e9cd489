"""An executor that was killed for its size, by Spark's words for that. tests/yarn has real ones."""

from types import SimpleNamespace

import pytest

import sparktrain as st
from sparktrain.runtime.failures import KilledForMemoryError, Restarts
from sparktrain.runtime.settings import Settings
from sparktrain.runtime.spark.end_reasons import raise_if_killed_for_memory

KILLED = "Container killed by YARN for exceeding {0} memory limits. {1} {0} memory used. Consider"
PHYSICAL = KILLED.format("physical", "9.1 GB of 9 GB")
POD = "\nThe executor with id 1 exited with exit code 137(SIGKILL, possible container OOM).\n\n"
LOST = st.CollectiveError("Rank 0 lost its link to rank 1.")


def explain(error, *answers, master="yarn"):
    spark = SimpleNamespace(conf={"spark.master": master, "spark.executor.memory": "8g"})
    raise_if_killed_for_memory(error, spark, iter(answers).__next__)


@pytest.mark.parametrize(
    ("master", "reason", "overhead"),
    [
        ("yarn", PHYSICAL, "3g"),
        ("yarn", KILLED.format("virtual", "21 GB of 18.9 GB"), "7g"),
        ("k8s://https://host", f"{POD}\t exit code: 137\n\t termination reason: OOMKilled\n", "2g"),
    ],
)
def test_a_reason_that_comes_late_names_the_setting_and_a_value(master, reason, overhead):
    with pytest.raises(KilledForMemoryError, match=f"spark.executor.memoryOverhead={overhead} or"):
        explain(LOST, [None], ["Container was preempted.", reason], master=master)


def test_under_connect_the_jobs_own_error_tells():
    lost = f"Spark lost a worker: ExecutorLostFailure (executor 1 exited) Reason: {PHYSICAL}"
    with pytest.raises(KilledForMemoryError):
        explain(st.ClusterError(lost), None)


def test_other_ends_keep_their_errors():
    explain(LOST, [f"{POD}\t termination reason: Error\n", f"Its log says: {PHYSICAL}"])
    explain(st.DataError("A label is null."), [PHYSICAL])


def test_only_work_that_was_getting_on_starts_again():
    restarts, killed = Restarts(Settings.read({}), "The fit"), KilledForMemoryError("killed")
    restarts.allow(killed, step=5)
    with pytest.raises(KilledForMemoryError):
        restarts.allow(killed, step=5)
