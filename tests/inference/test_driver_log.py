"""What happens on the executors, or in an estimator's fit, reaches the driver's log."""

import warnings

import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.data.columns import Encoding
from sparktrain.ml import NetworkEstimator
from tests.conftest import ROOT
from tests.data.ids.views import IDS, VIEWS
from tests.offline import model_offline
from tests.problems import classes
from tests.runtime.fits import trainer


def test_transform_warns_on_the_driver_of_unknown_ids_and_categories(spark):
    network = nn.Embedding(len(IDS["user"]), 1)
    spec = st.Trainer(network, loss=nn.MSELoss(), optimizer=optim.SGD()).spec
    features = Encoding("user").with_vocabularies({None: IDS["user"]})
    ids = model_offline(spec, VIEWS, features=features, label="views")
    table = st.load(ROOT / "tests/fixtures/stage-v1")
    columns = "concat('new', id) AS user", "'z' AS kind", "id / 200 AS x", "date'2020-01-05' AS day"
    df = spark.range(0, 200, 1, 2).selectExpr(*columns)
    with warnings.catch_warnings():  # which must not cost the context its accumulators
        warnings.filterwarnings("error", ".*its vocabulary")
        assert len(ids.transform(df).collect()) == 200
    with pytest.warns(UserWarning, match="'user'|'kind'") as caught:
        table.transform(ids.transform(df, output="of_user")).collect()
    said = [str(one.message) for one in caught]
    assert sum("'user' has no id that its vocabulary knows" in one for one in said) == 1
    assert sum("No value of column 'kind' is known" in one for one in said) == 1


def test_an_estimator_outside_a_notebook_logs_its_progress_and_its_notices(capsys):
    rows = pa.table({name: values.tolist() for name, values in classes(40).items()})
    NetworkEstimator(trainer(workers=1), epochs=2).fit(rows)
    log = capsys.readouterr().err
    assert "sparktrain: Training on 40 rows" in log  # a restart is such a notice too
    assert "epoch 2" in log
