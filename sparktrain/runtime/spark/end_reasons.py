"""Finding Spark's own reason for a job's end in its error, under classic Spark and Connect.

Spark tells the reason only as text, in which the user's values, names and messages follow it. So
the text is read from its start, one known phrase after another, and is never searched.
"""

from __future__ import annotations

import logging
import math
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from sparktrain._util.logging import swallowed
from sparktrain.errors import ClusterError
from sparktrain.runtime.failures import (
    TAG,
    Failure,
    KilledForMemoryError,
    NoSlotsError,
    SparkDiedError,
    is_loss,
)
from sparktrain.runtime.settings import parse_bytes
from sparktrain.runtime.spark.capacity import heap_bytes, overhead_bytes

logger = logging.getLogger(__name__)

_SPARK = r"org\.apache\.spark\."
_UP_TO_CAUSE = r"(?s:.*?)\n\t*(?:Caused by|Suppressed): "

# Each of these only says that what follows it is the reason.
_WRAPPERS = [
    rf"{_SPARK}SparkException: ",
    rf"(?:java\.util\.concurrent\.ExecutionException|java\.io\.IOException): (?={_SPARK}|java\.)",
    r"(?:Exception thrown in awaitResult|Multiple failures in stage materialization|Job aborted\.)"
    + _UP_TO_CAUSE,
    rf"{_SPARK}util\.Utils\$OriginalTryStackTraceException{_UP_TO_CAUSE}",
    r"\[STAGE_MATERIALIZATION_MULTIPLE_FAILURES\] [^:]+:\s+1\. SparkException: ",
    r"Job aborted due to stage failure:\s+",
    r"Task \d+ in stage \S+ failed \d+ times, most recent failure: ",
    r"Aborting TaskSet \S+ because task .*\ncannot run anywhere .*\nMost recent failure:\n",
    r"Lost task \S+ in stage \S+ \(TID \d+\) \(\S+ executor \S+\): ",
    r"(?:Could not recover from a failed barrier ResultStage|\w+Stage \d+ \(.*?\) has "
    r"(?:failed|exceeded) the maximum allowable [\w ]+: \d+)\. Most recent failure reason:\s+",
    r"Stage failed because barrier task \w+\(\d+, \d+\) finished unsuccessfully\.\s+",
]
_LOSSES = [
    # The scheduler's kinds of TaskEndReason.
    r"ExecutorLostFailure \(executor |FetchFailed\(|TaskResultLost \(|TaskKilled \(",
    # Data that went with an executor, and stages that can't be run again in part after that.
    rf"{_SPARK}(?:shuffle\.(?:Metadata)?FetchFailed|storage\.BlockFetch)Exception",
    r"A shuffle map stage with indeterminate output|Task with indeterminate results",
    r"[Rr]ollback failed due to|A pipelined group member failed with a fetch failure",
    # The executor's end of its connection to a Python worker.
    r"(?:[\w.]+\.PythonWorkerException: )?Python worker "
    r"(?:exited unexpectedly|failed to connect back|process terminated due to idle timeout)",
    r"java\.lang\.IllegalStateException: Python (?:daemon )?failed to launch worker",
    rf"(?:java\.net\.Socket|java\.io\.IO|{_SPARK}util\.TaskCompletionListener)Exception: "
    r"(?:Connection reset|Broken pipe)",
]
_WRAPPER, _LOSS = (re.compile("|".join(phrases)) for phrases in (_WRAPPERS, _LOSSES))
_TOO_FEW_SLOTS = re.compile(r"([\w.]+\.BarrierJobSlotsNumberCheckFailed: )?\[SPARK-24819\]")
_FATAL = re.compile(r"java\.lang\.(OutOfMemoryError|StackOverflowError)[^\n]{0,80}")
_SIZE = r"[\d.]+ [KMGTP]?B"
_CONTAINER_OUTGROWN = re.compile(
    r"(?:Spark lost a worker: ExecutorLostFailure \([^)]*\) Reason: )?"
    r"Container killed by YARN for exceeding (?P<kind>physical|virtual) memory limits\. "
    rf"(?P<used>{_SIZE}) of (?P<limit>{_SIZE})"
)
# Any SIGKILL gives the exit code 137, so only the kubelet's own word counts.
_POD_OUTGROWN = re.compile(
    r"\s*The executor with id \S+ exited with (?s:.*)\n\t termination reason: OOMKilled"
)
_REASON_SECONDS = 10.0  # YARN's reason comes by way of the node, the manager and the master
_OVERHEAD = "spark.executor.memoryOverhead"
_VIRTUAL_RATIO = 2.1  # the default of yarn.nodemanager.vmem-pmem-ratio


def translate(error: BaseException) -> BaseException:
    """Return our error for a failed Spark job, or Spark's own if the user's query is at fault."""
    if failure := Failure.find(str(error), TAG):
        return failure.to_error()
    reason = _reason_for(error)
    if _LOSS.match(reason):  # its process, or one that held its input, has gone
        line = re.sub(r"Reason: \s+", "Reason: ", reason).splitlines()[0]  # a pod's starts below
        cause = line.partition(" Consider setting")[0]
        return ClusterError(f"Spark lost a worker: {cause[:300]}")
    if _TOO_FEW_SLOTS.match(reason):
        return NoSlotsError(
            "Spark refused the barrier job, since the cluster has fewer task slots than the job "
            "has workers. Set workers= lower, or start executors."
        )
    if fatal := _FATAL.match(reason):
        return SparkDiedError.of(fatal[0])
    return error


def raise_if_killed_for_memory(
    error: BaseException | None, spark: Any, losses: Callable[[], Sequence[str | None] | None]
) -> None:
    """Raise the cause of a job's `error`, if that is an executor which was killed for its size.

    The error itself seldom says so, since ranks miss a peer before Spark knows why it went.

    Args:
        losses: Gives Spark's reason for each executor that the job has lost, which is None while
            Spark still awaits it.
    """
    if not is_loss(error):
        return
    cause = None
    with swallowed(logger, "asking why executors were lost", Exception):
        if not spark.conf.get("spark.master", "").startswith(("yarn", "k8s://")):
            return
        deadline = time.monotonic() + _REASON_SECONDS
        while None in (reasons := losses() or ()) and time.monotonic() < deadline:
            time.sleep(0.2)
        for reason in filter(None, [str(error), *reasons]):
            if kill := _CONTAINER_OUTGROWN.match(reason):
                cause = _container_outgrown(kill, heap_bytes(spark.conf))
            elif _POD_OUTGROWN.match(reason):
                what = "Kubernetes killed an executor for its memory (OOMKilled)."
                cause = _too_small(what, 2 * overhead_bytes(spark.conf))
    if cause:
        raise cause from None


def _container_outgrown(kill: re.Match[str], heap: int) -> KilledForMemoryError:
    number, unit = kill["used"].split()
    used = float(number) * parse_bytes(f"1{unit}")
    what = (
        f"YARN killed an executor that used {kill['used']} of {kill['kind']} memory, where its "
        f"container allows {kill['limit']}."
    )
    if kill["kind"] == "physical":  # it was killed on its way up, so it needs more than it had
        return _too_small(what, 2 * (used - heap))
    other = "have yarn.nodemanager.vmem-check-enabled set to false on the nodes"
    return _too_small(what, 1.5 * used / _VIRTUAL_RATIO - heap, other)


def _too_small(
    what: str, overhead: float, other: str = "lower spark.executor.cores or spark.sparktrain.memory"
) -> KilledForMemoryError:
    return KilledForMemoryError(
        f"{what} Python workers count toward that, outside the heap. Start Spark with "
        f"{_OVERHEAD}={max(math.ceil(overhead / 2**30), 1)}g or more, or {other}."
    )


def _reason_for(error: BaseException) -> str:
    """Return the text from the reason on, or none if Spark blames the query."""
    text, kind = str(error), type(error)
    if kind.__name__ == "Py4JJavaError":
        text = text.partition("\n: ")[2]
    elif kind.__module__ != "pyspark.errors.exceptions.connect":
        return ""
    elif kind.__name__ in ("UnknownException", "SparkConnectGrpcException"):
        text = re.sub(r"\A\(([\w.$]+)\) ", r"\1: ", text)
    elif kind.__name__ != "SparkException":
        return ""
    while wrapper := _WRAPPER.match(text):
        text = text[wrapper.end() :]
    return text
