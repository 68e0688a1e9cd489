"""Running the same fit again resumes it."""

import pytest

import sparktrain as st
from sparktrain import nn, optim, triggers
from tests.problems import bits, classes, mlp
from tests.spark.fits import Recorder, frame, trainer


@pytest.fixture(scope="module")
def train(spark):
    return frame(spark, classes(60))


def fit(df, strategy=None, network=None, **options):
    fitting = trainer(
        network or mlp(nn.Dropout(0.2)),
        optimizer=optim.Adam(0.01, schedule=optim.ExponentialLR(0.9)),
        strategy=strategy or st.RingAllReduce(workers=2),
    )
    return fitting.fit(df, **{"batch_size": 20, "verbose": False} | options)


def losses(model):
    return [(entry["step"], entry["loss"], entry["accuracy"]) for entry in model.history]


@pytest.mark.parametrize("kind", [st.RingAllReduce, st.DistBelief])
def test_three_and_three_epochs_are_six(train, tmp_path, kind):
    strategy, recorder = kind(workers=2), Recorder()
    fit(train, strategy, epochs=3, checkpoint=tmp_path)
    resumed = fit(train, strategy, epochs=6, checkpoint=tmp_path, callbacks=[recorder])
    whole = fit(train, strategy, epochs=6)
    assert (bits(resumed.weights), losses(resumed)) == (bits(whole.weights), losses(whole))
    assert [entry["epoch"] for entry in recorder.entries] == [4, 5, 6]
    assert [event["kind"] for event in resumed.history.events] == ["resume"]
    assert bits(fit(train, strategy, epochs=6, checkpoint=tmp_path).weights) == bits(whole.weights)


def test_another_network_or_other_rows_are_refused(train, tmp_path):
    fit(train, checkpoint=tmp_path)
    with pytest.raises(st.ConfigurationError, match=r"Its network differs.*initial="):
        fit(train, network=nn.Linear(5, 3), checkpoint=tmp_path)
    with pytest.raises(st.ConfigurationError, match=r"Its training data differs.*initial="):
        fit(train.where("label > 0"), checkpoint=tmp_path)


def test_other_workers_start_the_epoch_again_from_s3(train, s3):
    place = st.Checkpoint("s3://bucket/resized", every=triggers.EverySteps(2), storage_options=s3)
    fit(train, until=triggers.MaxSteps(4), checkpoint=place)
    model = fit(train, st.RingAllReduce(workers=3), epochs=2, checkpoint=place)
    assert [event["kind"] for event in model.history.events] == ["resume", "epoch_restart"]
    assert (model.history[-1]["step"], model.history[-1]["rows"]) == (7, 60)
    model.save("s3://bucket/model", storage_options=s3)
    assert bits(st.load("s3://bucket/model", storage_options=s3).weights) == bits(model.weights)


@pytest.mark.parametrize("path", ["/dev/null/run", "nowhere://run"])
def test_a_path_that_cannot_be_written_fails_before_any_job(train, path):
    with pytest.raises(st.StorageError, match=path):
        fit(train.where("assert_true(label < 0) IS NULL"), checkpoint=path)
