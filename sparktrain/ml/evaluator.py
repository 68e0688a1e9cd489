"""The evaluator by which Spark's tuners compare rankers."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from pyspark.ml.evaluation import Evaluator
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable

from sparktrain._util.checks import whole
from sparktrain.data.columns import Columns, Encoding
from sparktrain.data.kinds import NUMBERS
from sparktrain.errors import DataError
from sparktrain.ml.params import NDCGParams
from sparktrain.runtime.frame import frame_of
from sparktrain.tabular.columns.labels.relevance import GroupNDCG
from sparktrain.tabular.groups import ndcg_totals


class NDCGEvaluator(Evaluator, NDCGParams, DefaultParamsReadable, DefaultParamsWritable):
    """The groups' mean NDCG at `k`, of any column of scores, as a `NeuralRanker` measures it.

    It takes a Spark DataFrame, a pandas frame or an Arrow table.
    """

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
        self.setParams(groupCol=groupCol, labelCol=labelCol, predictionCol=predictionCol)
        self.setParams(weightCol=weightCol, k=k)

    def _evaluate(self, dataset: Any) -> float:
        frame, metric = frame_of(dataset), GroupNDCG(whole("k", self.getK()))
        given = self.getPredictionCol(), self.getLabelCol(), self.getGroupCol()
        score, label, group = (frame.schema[name].name for name in given)
        weight = frame.schema[self.getWeightCol()].name if self.getWeightCol() else None
        if (field := frame.schema[score]).kind not in NUMBERS:
            raise DataError(f"Column {score!r} is a {field.type_name}, but a score is one number.")
        columns = Columns(Encoding(score), label, weight, group=group)
        work = partial(ndcg_totals, columns, metric)
        totals = np.sum([(0, 0), *frame.grouped(group).map(columns.names, work, "evaluating")], 0)
        if not totals[1]:
            raise DataError(f"NDCG needs a group with a relevant row, but no {label!r} is above 0.")
        return metric.result(totals)
