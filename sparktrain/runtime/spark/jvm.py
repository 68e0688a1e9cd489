"""Every private call to Spark's JVM.

A platform's allow-list may refuse any of them, another Spark may lack it, and Connect has no JVM.
Each then gives None, and its caller has a way round.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from sparktrain.runtime.jobs import Activity

if TYPE_CHECKING:
    from pyspark import RDD
    from pyspark.sql import DataFrame, SparkSession

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
_COUNTERS = (
    "numCompleteTasks",
    "inputBytes",
    "inputRecords",
    "shuffleReadRecords",
    "shuffleWriteRecords",
    "diskBytesSpilled",
)
_MOST_TASKS = 100_000


def _unless_refused(
    method: Callable[Concatenate[Jvm, P], T],
) -> Callable[Concatenate[Jvm, P], T | None]:
    @functools.wraps(method)
    def call(self: Jvm, /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        if self.is_absent:
            return None
        from py4j.protocol import Py4JError, Py4JJavaError, Py4JNetworkError

        try:
            return method(self, *args, **kwargs)
        except (Py4JJavaError, Py4JNetworkError):  # the call was made, or the JVM is gone
            raise
        except (Py4JError, AttributeError, TypeError) as error:
            logger.debug("The JVM refused %s: %s", method.__name__, error)
            return None

    return call


class Jvm:
    """The JVM behind a session."""

    def __init__(self, spark: SparkSession, *, is_absent: bool) -> None:
        self.spark: Any = spark
        self.is_absent = is_absent

    @_unless_refused
    def slots(self) -> int:
        """Count the slots of the executors that are neither lost nor leaving."""
        profile = self._scala_context.resourceProfileManager().defaultResourceProfile()
        return int(self._scala_context.maxNumConcurrentTasks(profile))

    @_unless_refused
    def hosts(self) -> list[str]:
        """The host of each executor."""
        listed = _listed(self._scala_context.statusStore().executorList(True))
        return [one.hostPort().rpartition(":")[0] for one in listed if one.id() != "driver"]

    @_unless_refused
    def heap_bytes(self) -> int:
        return int(self._classes.Runtime.getRuntime().maxMemory())

    @_unless_refused
    def activity(self, tag: str) -> Activity:
        """Sum up the active stages of the jobs with this tag."""
        stages = self._active_stages(tag)
        running = sum(stage.numActiveTasks() for stage in stages)
        counters = tuple(getattr(stage, name)() for stage in stages for name in _COUNTERS)
        return Activity(len(stages), running, counters)

    @_unless_refused
    def executors(self, tag: str) -> set[str]:
        """Find the executors on which the jobs with this tag have tasks running."""
        return {task.executorId() for task in self._running_tasks(self._active_stages(tag))}

    @_unless_refused
    def is_running(self, attempt: int) -> bool:
        """Whether Spark still waits for this try of a task."""
        stages = _listed(self._scala_context.statusStore().activeStages())
        return any(task.taskId() == attempt for task in self._running_tasks(stages))

    @_unless_refused
    def takes_tasks(self, executor: str) -> bool:
        """Whether the executor is neither lost nor being decommissioned."""
        return bool(self._scala_context.schedulerBackend().isExecutorActive(executor))

    @_unless_refused
    def losses(self, since: float) -> list[str | None]:
        """Spark's reason for each executor that has gone since then, or None while it is due."""
        context = self._scala_context
        reasons: list[str | None] = []
        for one in _listed(context.statusStore().executorList(False)):
            if not one.isActive():
                if one.removeTime().get().getTime() >= since * 1000:
                    reasons.append(one.removeReason().get())
            elif one.id() != "driver" and not self.takes_tasks(one.id()):
                notice = context.taskScheduler().getExecutorDecommissionState(one.id())
                reasons += [] if notice.isDefined() else [None]
        return reasons

    @_unless_refused
    def hadoop_file_system(self, path: str) -> tuple[Any, Callable[[str], Any]]:
        """Return the file system for `path`, and the class that makes its paths."""
        path_class = self._classes.org.apache.hadoop.fs.Path
        configuration = self.spark._jsparkSession.sessionState().newHadoopConf()
        return path_class(path).getFileSystem(configuration), path_class

    @_unless_refused
    def hold_shuffle(self, frame: DataFrame) -> tuple[DataFrame, int | None]:
        """Tie a repartitioned frame to its shuffle, and return it with the shuffle's number."""
        rdd = frame._jdf.queryExecution().toRdd()
        held = self.spark._jsparkSession.internalCreateDataFrame(rdd, frame._jdf.schema(), False)
        return type(frame)(held, self.spark), _last_shuffle(rdd)

    @_unless_refused
    def remove_shuffle(self, number: int | None) -> None:
        """Remove its files, which Spark would keep until the JVM happens to collect garbage."""
        if number is not None and (cleaner := self._scala_context.cleaner()).isDefined():
            cleaner.get().doCleanupShuffle(number, False)

    @_unless_refused
    def cache_blobs(self, frame: DataFrame) -> CachedBlobs:
        return CachedBlobs(self, self.spark.sparkContext, frame)

    def _running_tasks(self, stages: list[Any]) -> Iterator[Any]:
        store = self._scala_context.statusStore()
        for stage in stages:
            tasks = _listed(store.taskList(stage.stageId(), stage.attemptId(), _MOST_TASKS))
            yield from (task for task in tasks if task.status() == "RUNNING")

    def _active_stages(self, tag: str) -> list[Any]:
        """Ask the status store, since the public tracker's figures can be ten seconds old."""
        tracker = self.spark.sparkContext.statusTracker()
        jobs = map(tracker.getJobInfo, self._scala_context.statusTracker().getJobIdsForTag(tag))
        ours = {stage for job in jobs if job for stage in job.stageIds}
        active = _listed(self._scala_context.statusStore().activeStages())
        return [stage for stage in active if stage.stageId() in ours]

    @property
    def _scala_context(self) -> Any:
        return self.spark.sparkContext._jsc.sc()

    @property
    def _classes(self) -> Any:
        return self.spark.sparkContext._jvm


class CachedBlobs:
    """A frame of one binary column as a cached JVM RDD, which tasks read without SQL."""

    def __init__(self, jvm: Jvm, context: Any, frame: DataFrame) -> None:
        self._jvm, self._context = jvm, context
        classes = context._jvm
        spark = classes.org.apache.spark
        self._read_bits = classes.java.util.BitSet.valueOf
        self._as_set = classes.scala.collection.immutable.BitSet.fromBitMask
        self._nothing = classes.scala.Option.empty()
        self._prune = spark.rdd.PartitionPruningRDD.create
        self._to_sequence = spark.api.python.PythonUtils.toSeq
        self._wrap = spark.api.java.JavaRDD.fromRDD

        self._blobs = getattr(frame._jdf, "as")(spark.sql.Encoders.BINARY()).javaRDD()
        self._shuffle = _last_shuffle(self._blobs.rdd())
        self.regroup([[0]])  # if any of its calls is refused, now is the time to learn it
        # On the heap, G1 gives arrays of this size up to twice the room that Spark counts.
        self._blobs.persist(spark.storage.StorageLevel.DISK_ONLY())

    def fill(self) -> None:
        self._blobs.count()

    def regroup(self, groups: Sequence[Sequence[int]]) -> RDD[bytes]:
        """Make each group of the frame's partitions one partition of an RDD, with no shuffle."""
        from pyspark import RDD
        from pyspark.serializers import NoOpSerializer

        source, tag, parts = self._blobs.rdd(), self._blobs.classTag(), []
        for group in groups:
            # A Scala set says which partitions are kept. As bits, it crosses Py4J in one call.
            bits = sum(1 << at for at in set(group)).to_bytes(max(group) // 8 + 1, "little")
            kept = self._prune(source, self._as_set(self._read_bits(bits).toLongArray()))
            parts.append(kept.coalesce(1, False, self._nothing, None))
        whole = source.context().union(self._to_sequence(parts), tag)
        return RDD(self._wrap(whole, tag), self._context, NoOpSerializer())

    def close(self) -> None:
        self._blobs.unpersist(False)
        self._jvm.remove_shuffle(self._shuffle)


def _last_shuffle(rdd: Any) -> int | None:
    """Find the number of the shuffle that feeds an RDD of the JVM's."""
    while not (parents := rdd.dependencies()).isEmpty():
        if parents.head().getClass().getSimpleName() == "ShuffleDependency":
            return int(parents.head().shuffleId())
        rdd = parents.head().rdd()
    return None


def _listed(sequence: Any) -> list[Any]:
    return [sequence.apply(at) for at in range(sequence.size())]
