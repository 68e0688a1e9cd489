"""Train neural networks on Spark DataFrames, data-parallel.

Public are the names below, and those of `nn`, `optim`, `metrics` and `triggers`. Importing this
needs only numpy and pyarrow, which is all that executors have: pyspark and the driver's other
libraries are imported where they are used.
"""

from typing import TYPE_CHECKING, Any

from sparktrain._util import libraries as _libraries  # noqa: F401

# isort: split
from sparktrain import metrics, nn, optim, triggers
from sparktrain._util.position import TrainingPosition
from sparktrain._util.version import __version__
from sparktrain.collective import (
    AggregateSmallTensors,
    AllReduceCrossTowerOps,
    AllReduceOptions,
    BucketByBytes,
    ConcatenateAndSplit,
    CrossTowerOps,
    Device,
    Group,
    Handle,
    Mirrored,
    MirroredVariable,
    NoPacking,
    PerDevice,
    Reduction,
    SingleDeviceReduceCrossTowerOps,
    SparseRows,
    VariableAggregation,
    VariableSynchronization,
)
from sparktrain.data.hashed import Hashed
from sparktrain.errors import (
    ClusterError,
    CollectiveError,
    CollectiveMismatchError,
    CollectiveTimeoutError,
    ConfigurationError,
    DataError,
    DivergenceError,
    SparkTrainError,
    StorageError,
    WorkerError,
)
from sparktrain.model import Model, load
from sparktrain.pyfunc import MLflow
from sparktrain.pytorch.losses.loss import ModelLoss, TorchLoss
from sparktrain.pytorch.module import TorchModule
from sparktrain.pytorch.optimizer import TorchOptimizer
from sparktrain.report.callbacks import Callback
from sparktrain.report.history import History
from sparktrain.report.tensorboard import TensorBoard
from sparktrain.report.timeline import Timeline
from sparktrain.runtime.spark import installation as _installation
from sparktrain.runtime.spark.run import run
from sparktrain.runtime.vocabularies import Vocabulary
from sparktrain.storage import migrations as _migrations
from sparktrain.storage.checkpoints import Checkpoint
from sparktrain.strategies.distbelief.strategy import DistBelief
from sparktrain.strategies.ring.strategy import RingAllReduce
from sparktrain.strategies.stragglers import DropStragglers
from sparktrain.tabular.encoder import TableEncoder
from sparktrain.trainer import Trainer

if TYPE_CHECKING:
    from sparktrain.strategies.distbelief.accumulator import WeightAccumulator

__all__ = [
    "AggregateSmallTensors",
    "AllReduceCrossTowerOps",
    "AllReduceOptions",
    "BucketByBytes",
    "Callback",
    "Checkpoint",
    "ClusterError",
    "CollectiveError",
    "CollectiveMismatchError",
    "CollectiveTimeoutError",
    "ConcatenateAndSplit",
    "ConfigurationError",
    "CrossTowerOps",
    "DataError",
    "Device",
    "DistBelief",
    "DivergenceError",
    "DropStragglers",
    "Group",
    "Handle",
    "Hashed",
    "History",
    "MLflow",
    "Mirrored",
    "MirroredVariable",
    "Model",
    "ModelLoss",
    "NoPacking",
    "PerDevice",
    "Reduction",
    "RingAllReduce",
    "SingleDeviceReduceCrossTowerOps",
    "SparkTrainError",
    "SparseRows",
    "StorageError",
    "TableEncoder",
    "TensorBoard",
    "Timeline",
    "TorchLoss",
    "TorchModule",
    "TorchOptimizer",
    "Trainer",
    "TrainingPosition",
    "VariableAggregation",
    "VariableSynchronization",
    "Vocabulary",
    "WeightAccumulator",
    "WorkerError",
    "__version__",
    "load",
    "metrics",
    "nn",
    "optim",
    "run",
    "triggers",
]

_migrations.install()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "WeightAccumulator":  # its base class is pyspark's, which is slow to import
            _installation.require_pyspark("WeightAccumulator")
            from sparktrain.strategies.distbelief.accumulator import WeightAccumulator

            return WeightAccumulator
        raise AttributeError(f"module 'sparktrain' has no attribute {name!r}")
