"""Finding Spark's own reason for a job's end in its error, under classic Spark and Connect.

Spark tells the reason only as text, in which the user's values, names and messages follow it. So
the text is read from its start, one known phrase after another, and is never searched.
"""

from __future__ import annotations

import re

from sparktrain.errors import ClusterError
from sparktrain.runtime.failures import TAG, Failure, NoSlotsError, SparkDiedError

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


def translate(error: BaseException) -> BaseException:
    """Return our error for a failed Spark job, or Spark's own if the user's query is at fault."""
    if failure := Failure.find(str(error), TAG):
        return failure.to_error()
    reason = _reason_for(error)
    if _LOSS.match(reason):  # its process, or one that held its input, has gone
        cause = reason.splitlines()[0].partition(" Consider setting")[0]
        return ClusterError(f"Spark lost a worker: {cause[:300]}")
    if _TOO_FEW_SLOTS.match(reason):
        return NoSlotsError(
            "Spark refused the barrier job, since the cluster has fewer task slots than the job "
            "has workers. Set workers= lower, or start executors."
        )
    if fatal := _FATAL.match(reason):
        return SparkDiedError.of(fatal[0])
    return error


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
