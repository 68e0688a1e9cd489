"""The ranker under Spark Connect."""

import pytest

from tests.ml.test_ranker import check_on_spark, check_tuning

pytestmark = [pytest.mark.connect, pytest.mark.soak]


def test_two_workers_give_the_model_of_pandas(spark):
    check_on_spark(spark, workers=2)


def test_a_cross_validator_picks_by_ndcg(spark, tmp_path):
    check_tuning(spark, tmp_path)
