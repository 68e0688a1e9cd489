"""Running the same fit again resumes it."""

import os

import pyarrow.compute as pc
import pytest

import sparktrain as st
from sparktrain import nn, optim, triggers
from tests.problems import bits, classes, mlp
from tests.runtime.fits import Recorder, arrow_table, frame, trainer


@pytest.fixture(scope="module")
def train():
    return arrow_table(classes(60))


@pytest.fixture(scope="module")
def on_spark(spark):
    return frame(spark, classes(60))


def fit(df, strategy=None, network=None, **options):
    fitting = trainer(
        network or mlp(nn.Dropout(0.2)),
        optimizer=optim.Adam(0.01, schedule=optim.ExponentialLR(0.9)),
        strategy=strategy or st.RingAllReduce(workers=1),
    )
    return fitting.fit(df, **{"batch_size": 20, "verbose": False} | options)


def losses(model):
    return [(entry["step"], entry["loss"], entry["accuracy"]) for entry in model.history]


@pytest.mark.parametrize("kind", [st.RingAllReduce, st.DistBelief])
@pytest.mark.slow
def test_three_and_three_epochs_are_six(on_spark, tmp_path, kind):
    train, strategy, recorder = on_spark, kind(workers=2), Recorder()
    fit(train, strategy, epochs=3, checkpoint=tmp_path)
    resumed = fit(train, strategy, epochs=6, checkpoint=tmp_path, callbacks=[recorder])
    whole = fit(train, strategy, epochs=6)
    assert (bits(resumed.weights), losses(resumed)) == (bits(whole.weights), losses(whole))
    assert [entry["epoch"] for entry in recorder.entries] == [4, 5, 6]
    assert [event["kind"] for event in resumed.history.events] == ["resume"]
    with pytest.warns(UserWarning, match="Nothing was trained"):
        again = fit(train, strategy, epochs=6, checkpoint=tmp_path)
    assert bits(again.weights) == bits(whole.weights)


def test_a_finished_fit_is_handed_back_only_for_its_own_settings(train, tmp_path):
    def with_rate(rate, epochs, strict=True):
        place = st.Checkpoint(tmp_path, strict=strict)
        fitting = trainer(optimizer=optim.Adam(rate), workers=1)
        return fitting.fit(train, epochs=epochs, checkpoint=place, verbose=False)

    with_rate(0.1, 2)
    for strict in (True, False):
        with pytest.raises(st.ConfigurationError, match=r"optimizer differs at lr: 0.1 there"):
            with_rate(0.01, 2, strict)
    with pytest.raises(st.ConfigurationError, match="epochs or until differs"):
        with_rate(0.1, 1)
    (event,) = with_rate(0.01, 3).history.events
    assert event["message"].endswith("What has changed: optimizer, epochs or until.")

    # The script of these two stages is run again.
    with pytest.warns(UserWarning, match="Nothing was trained.* at step 3") as caught:
        with_rate(0.1, 2)
    assert [one.filename for one in caught if "Nothing" in str(one.message)] == [__file__]


def test_a_fit_resumes_with_a_damaged_history_and_says_what_it_lost(train, tmp_path):
    before = fit(train, epochs=66, batch_size=60, checkpoint=tmp_path)
    (page,) = (tmp_path / "history").iterdir()
    page.write_bytes(page.read_bytes()[:-1] + b"x")
    with pytest.warns(UserWarning, match="Lost: the history's entries for steps 1 to 64"):
        model = fit(train, epochs=67, batch_size=60, checkpoint=tmp_path)
    assert [event["kind"] for event in model.history.events] == ["resume", "history_loss"]
    assert [entry["epoch"] for entry in model.history] == [65, 66, 67]
    assert losses(model)[:2] == losses(before)[-2:]


def test_a_second_fit_on_the_folder_is_refused_while_the_first_runs(train, tmp_path):
    refused = []

    def start_another(entry):
        with pytest.raises(st.StorageError, match="Another fit is writing checkpoints"):
            fit(train, epochs=9, checkpoint=tmp_path)
        refused.append(entry["epoch"])

    fit(train, epochs=2, checkpoint=tmp_path, callbacks=[start_another])
    assert refused == [1, 2]
    assert sorted(os.listdir(tmp_path)) == ["slices", "step-000000000003", "step-000000000006"]


def test_early_stopping_added_on_resuming_says_that_it_starts_anew(train, tmp_path):
    """The more it learns, the worse it does on these labels."""
    table = classes(60)
    options = {"validation": arrow_table(table | {"label": (table["label"] + 1) % 3})}
    options |= {"checkpoint": tmp_path, "network": nn.Linear(5, 3)}
    before = fit(train, epochs=3, **options)
    until, recorder = triggers.EarlyStopping(patience=2), Recorder()
    model = fit(train, until=until, callbacks=[recorder], **options)
    scores = [entry["val_loss"] for entry in model.history]
    assert (len(scores), scores) == (5, sorted(scores))
    assert bits(model.weights) == bits(before.weights)
    assert [event["kind"] for event in model.history.events] == ["resume", "best_restart"]
    assert "EarlyStopping looks only at step 9 and later" in recorder.notices[-1]


@pytest.mark.slow
def test_an_update_that_is_not_finite_leaves_the_first_weights_and_no_checkpoint(
    spark, tmp_path, strategy
):
    table = classes(60)
    df = frame(spark, table | {"features": table["features"] * [1, 1, 1, 1, 0]})
    fitting = trainer(nn.Linear(5, 3), optimizer=optim.Adam(eps=0), strategy=strategy(workers=2))
    place = st.Checkpoint(tmp_path, every=triggers.EverySteps(1))
    with pytest.raises(st.DivergenceError, match="update was not finite at step 1") as caught:
        fitting.fit(df, checkpoint=place, verbose=False)
    assert bits(caught.value.model.weights) == bits(fitting.spec.first_snapshot().state.weights)
    assert os.listdir(tmp_path) == []


def test_another_network_or_other_rows_are_refused(train, tmp_path):
    fit(train, checkpoint=tmp_path)
    with pytest.raises(st.ConfigurationError, match=r"Its network differs.*initial="):
        fit(train, network=nn.Linear(5, 3), checkpoint=tmp_path)
    with pytest.raises(st.ConfigurationError, match=r"Its training data differs.*initial="):
        fit(train.filter(pc.field("label") > 0), checkpoint=tmp_path)


@pytest.mark.slow
def test_another_batch_size_starts_the_epoch_again_from_s3(on_spark, s3):
    place = st.Checkpoint("s3://bucket/resized", every=triggers.EverySteps(2), storage_options=s3)
    fit(on_spark, st.RingAllReduce(workers=2), until=triggers.MaxSteps(4), checkpoint=place)
    model = fit(on_spark, st.RingAllReduce(workers=3), epochs=2, batch_size=25, checkpoint=place)
    assert [event["kind"] for event in model.history.events] == ["resume", "epoch_restart"]
    assert (model.history[-1]["step"], model.history[-1]["rows"]) == (7, 60)
    model.save("s3://bucket/model", storage_options=s3)
    assert bits(st.load("s3://bucket/model", storage_options=s3).weights) == bits(model.weights)


@pytest.mark.parametrize("path", ["/dev/null/run", "nowhere://run"])
def test_a_path_that_cannot_be_written_fails_before_any_job(on_spark, path):
    with pytest.raises(st.StorageError, match=path):
        fit(on_spark.where("assert_true(label < 0) IS NULL"), checkpoint=path)
