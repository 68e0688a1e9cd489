"""The evaluator by which Spark's tuners compare rankers."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from pyspark.ml.evaluation import Evaluator
from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import HasLabelCol, HasPredictionCol, HasWeightCol
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable

from sparktrain._util.checks import whole
from sparktrain.data.columns import Columns, Encoding
from sparktrain.data.kinds import NUMBERS
from sparktrain.errors import DataError
from sparktrain.runtime.frame import frame_of
from sparktrain.tabular.columns.labels.relevance import GroupNDCG
from sparktrain.tabular.groups import ndcg_totals


class NDCGEvaluator(
    Evaluator,
    HasLabelCol,
    HasPredictionCol,
    HasWeightCol,
    DefaultParamsReadable,
    DefaultParamsWritable,
):
    """The groups' mean NDCG at `k`, of any column of scores, as a `NeuralRanker` measures it.

    It takes a Spark DataFrame, a pandas frame or an Arrow table.
    """

    groupCol: Param[str] = Param(
        Params._dummy(), "groupCol", "the column that names a row's group", TypeConverters.toString
    )
    k: Param[int] = Param(Params._dummy(), "k", "the places that count", TypeConverters.toInt)

    def __init__(
        self,
        *,
        groupCol: str = "group",
        labelCol: str = "label",
        predictionCol: str = "prediction",
        weightCol: str | None = None,
        k: int = 10,
    ) -> None:
        super().__init__()
        self._set(groupCol=groupCol, labelCol=labelCol, predictionCol=predictionCol, k=k)
        if weightCol:
            self._set(weightCol=weightCol)

    def _evaluate(self, dataset: Any) -> float:
        frame, metric = frame_of(dataset), GroupNDCG(whole("k", self.getOrDefault(self.k)))
        params = self.predictionCol, self.labelCol, self.weightCol, self.groupCol
        score, label, weight, group = (
            frame.schema[self.getOrDefault(one)].name if self.isDefined(one) else ""
            for one in params
        )
        if (field := frame.schema[score]).kind not in NUMBERS:
            raise DataError(f"Column {score!r} is a {field.type_name}, but a score is one number.")
        columns = Columns(Encoding(score), label, weight or None, group=group)
        work = partial(ndcg_totals, columns, metric)
        totals = np.sum([(0, 0), *frame.grouped(group).map(columns.names, work, "evaluating")], 0)
        if not totals[1]:
            raise DataError(f"NDCG needs a group with a relevant row, but no {label!r} is above 0.")
        return metric.result(totals)
