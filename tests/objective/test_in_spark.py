"""A torch model of raw rows, from the fit to a reloaded model and a resumed one."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F

import sparktrain as st
from sparktrain import metrics, nn, optim
from sparktrain.ml import NetworkEstimator

TEXTS = [f"{'ab' * (at % 7)}{'z' * (at % 2)}." for at in range(42)]
NOTES = pd.DataFrame(
    [(text, "zed" if "z" in text else "plain", len(text) / 10) for text in TEXTS],
    columns=["text", "kind", "size"],
)


@pytest.fixture(scope="module")
def notes(spark):
    return spark.createDataFrame(NOTES)


def collate(batch):
    letters = [torch.tensor([ord(letter) % 32 for letter in text]) for text in batch["text"]]
    ids = torch.nn.utils.rnn.pad_sequence(letters, batch_first=True)
    return {"padding": ids == 0, "ids": ids}


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(32, 4)
        self.kind, self.size = torch.nn.Linear(4, 2), torch.nn.Linear(4, 1)

    def encode(self, ids, padding):
        return self.table(ids).masked_fill(padding[..., None], 0).sum(1) / 5

    def forward(self, ids, padding):
        hidden = self.encode(ids, padding)
        return {"kind": self.kind(hidden).softmax(1), "size": self.size(hidden).squeeze()}


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = torch.nn.Parameter(torch.zeros(()))

    def forward(self, out, y):
        return (out - y).abs() / self.log_scale.exp() + self.log_scale


def reader_trainer(strategy):
    torch.manual_seed(0)
    return st.Trainer(
        Reader(),
        loss={"kind": lambda o, y: F.nll_loss(o.log(), y, reduction="none"), "size": Scaled()},
        loss_weights={"size": 0.5},
        metrics={"kind": [metrics.Accuracy()], "size": [metrics.MAE()]},
        optimizer=optim.Adam(0.1),
        strategy=strategy,
        micro_batch_size=6,
        dtype="float64",
    )


OPTIONS = {
    "features": ["text"],
    "label": {"kind": "kind", "size": "size"},
    "collate": collate,
    "batch_size": 21,
    "verbose": False,
}


@pytest.mark.slow
def test_a_model_of_raw_text_with_two_tasks_is_saved_scored_and_resumed(notes, strategy, tmp_path):
    trainer, options = reader_trainer(strategy(workers=2)), OPTIONS | {"validation": notes}
    trainer.fit(notes, epochs=2, checkpoint=tmp_path / "run", **options)
    resumed = trainer.fit(notes, epochs=4, checkpoint=tmp_path / "run", **options)
    whole = reader_trainer(st.RingAllReduce(workers=1)).fit(notes, epochs=4, **options)
    assert resumed.history.events[0]["kind"] == "resume"
    assert whole.weights["loss.size.log_scale"] != 0
    for name, array in whole.weights.items():
        np.testing.assert_allclose(resumed.weights[name], array, 0, 1e-9)
    assert all(rank["collate"] > 0 for rank in resumed.timeline.ranks)

    resumed.save(tmp_path / "model")
    with pytest.raises(st.StorageError, match="trust=True"):
        st.load(tmp_path / "model").predict(TEXTS)
    model = st.load(tmp_path / "model", trust=True)
    module, inputs = model.to_torch(), collate({"text": TEXTS})
    wanted = {name: x.detach().numpy() for name, x in module(**inputs).items()}
    for given in ({"text": TEXTS}, TEXTS, notes.toPandas()):
        np.testing.assert_allclose(model.predict(given)["size"], wanted["size"])
    np.testing.assert_allclose(model.predict(TEXTS[:1])["size"], wanted["size"][:1])
    np.testing.assert_allclose(model.predict_proba(TEXTS, select="kind"), wanted["kind"])
    assert model.classes == {"kind": ["plain", "zed"]}

    renamed = notes.toDF("note", "sort", "length")
    scored = model.transform(renamed, features=["note"])
    rows = model.transform(scored, features=["note"], method="encode", output="code").collect()
    np.testing.assert_allclose([row.prediction.kind for row in rows], wanted["kind"])
    np.testing.assert_allclose([row.code for row in rows], module.encode(**inputs).detach())
    scores = model.evaluate(renamed, features=["note"], label={"kind": "sort", "size": "length"})
    assert scores == pytest.approx({name: model.history[-1][f"val_{name}"] for name in scores})
    assert set(scores) == {"loss", "kind_loss", "size_loss", "kind_accuracy", "size_mae"}

    with pytest.raises(st.DataError, match=r"has the labels \['other'\]"):
        model.evaluate(notes.replace("zed", "other"))
    with pytest.raises(st.ConfigurationError, match="no method or submodule 'encoder'"):
        model.transform(notes, method="encoder")


@pytest.mark.slow
def test_a_workers_warning_reaches_the_driver_once(notes, strategy):
    class Open(torch.nn.Embedding):
        def forward(self, ids=None, attention_mask=None, **kwargs):
            return super().forward(ids).mean(1) * kwargs.get("scale", 1)

    trainer = st.Trainer(
        Open(32, 2), loss=F.cross_entropy, optimizer=optim.SGD(0.1), strategy=strategy(workers=2)
    )
    with pytest.warns(UserWarning, match="The input 'padding' is no argument") as caught:
        trainer.fit(notes, **OPTIONS | {"label": "kind"})
    assert sum("'padding'" in str(one.message) for one in caught) == 1


def test_a_checkpoint_refuses_another_loss_unless_told_otherwise(tmp_path):
    def fit(loss, checkpoint, epochs):
        trainer = st.Trainer(torch.nn.Linear(1, 1), loss=loss, optimizer=optim.SGD(0.1))
        return trainer.fit(
            NOTES,
            features="size",
            label="size",
            epochs=epochs,
            checkpoint=checkpoint,
            verbose=False,
        )

    fit(F.mse_loss, tmp_path, 1)
    with pytest.raises(st.ConfigurationError, match=r"MSELoss.*L1Loss.*strict=False"):
        fit(F.l1_loss, tmp_path, 2)
    events = fit(F.l1_loss, st.Checkpoint(tmp_path, strict=False), 2).history.events
    assert [event["kind"] for event in events] == ["resume"]


def test_classes_keep_the_numbers_of_the_initial_model(tmp_path):
    trainer = st.Trainer(nn.Linear(1, 2), loss=nn.CrossEntropyLoss(), optimizer=optim.SGD(0.1))
    options = {"features": "size", "verbose": False}
    first = trainer.fit(NOTES, label="kind", **options)
    some = NOTES.query("kind == 'zed'").rename(columns={"kind": "sort"})
    options |= {"label": "sort", "checkpoint": tmp_path, "epochs": 9}
    second = trainer.fit(some, initial=first, **options)
    assert second.classes == ["plain", "zed"]
    assert second.predict([[1.0]]).argmax() == 1
    with pytest.raises(st.ConfigurationError, match="initial differs"):
        trainer.fit(some, **options | {"epochs": 10})


def test_a_stage_gives_the_probabilities_and_the_strings_of_a_sigmoid_network():
    module = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Sigmoid())
    trainer = st.Trainer(module, loss=torch.nn.BCELoss(), optimizer=optim.SGD(0.1))
    stage = NetworkEstimator(trainer, featuresCols=["size"], labelCol="kind", epochs=1).fit(NOTES)
    scored, shares = stage.transform(NOTES), stage.model.predict(NOTES)[:, 0]
    np.testing.assert_allclose([one[1] for one in scored["probability"]], shares, 1e-5)
    assert scored["prediction"].tolist() == np.where(shares > 0.5, "zed", "plain").tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": None}, "needs a label, but label=None"),
        ({"label": "kind"}, "'kind' has strings, which are classes"),
        ({"label": {"a": "size", "b": "size"}}, "takes one label"),
        ({"label": ["size"]}, "label must be a column"),
        ({"label": "size", "collate": "text"}, "collate must be a function"),
        ({"label": "size", "features": ["text"]}, "collate="),
        ({"label": "sise", "collate": lambda batch: batch["size"][:, None]}, "'sise'"),
    ],
)
def test_columns_that_do_not_suit_the_objective_are_refused(options, message):
    trainer = st.Trainer(nn.Linear(1, 1), loss=nn.MSELoss(), optimizer=optim.SGD(0.1))
    with pytest.raises((st.ConfigurationError, st.DataError), match=message):
        trainer.fit(NOTES, **{"features": "size", "verbose": False} | options)
