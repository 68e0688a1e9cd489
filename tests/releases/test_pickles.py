"""What we pickle today names only what users import, so that modules are free to move."""

import json
import pickle
import pkgutil
import re

import numpy as np
import pytest

import sparktrain as st
from sparktrain import metrics, nn, optim, triggers
from sparktrain.storage import pickling
from tests.problems import mlp
from tests.releases import RELEASES, pickled
from tests.spies import Counts


def modules_named(data):
    """Of sparktrain. A public name is written as "module:name", and is left out."""
    return set(re.findall(rb"sparktrain(?:\.\w+)+(?![\w.:])", data))


def built_in_and_own():
    inputs = nn.Branches({"id": nn.Embedding(9, 2), "x": nn.Residual(nn.Identity())})
    images = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.MaxPool2d(2), nn.Flatten())
    return {
        "networks": [mlp(Counts(), nn.LayerNorm(8), nn.Dropout()), inputs, images],
        "losses": [nn.CrossEntropyLoss(weight=[1, 2]), nn.HuberLoss()],
        "metrics": [metrics.F1(), metrics.ROCAUC(), metrics.NDCG(3)],
        "optimizer": optim.AdamW(schedule=optim.ReduceLROnPlateau()),
        "until": triggers.EarlyStopping(),
        "strategies": [
            st.RingAllReduce(packer=st.NoPacking()),
            st.DistBelief(stragglers=st.DropStragglers()),
        ],
    }


def of_torch():
    torch = pytest.importorskip("torch")
    trainer = st.Trainer(
        st.TorchModule(torch.nn.Linear(2, 2)), loss=torch.nn.MSELoss(), optimizer=optim.SGD(0.1)
    )
    return [trainer.spec.network, trainer.spec.loss]


@pytest.mark.parametrize("build", [built_in_and_own, of_torch])
def test_a_pickle_names_no_private_module(build):
    parts = build()
    assert modules_named(pickle.dumps(parts))
    assert modules_named(data := pickling.dumps(parts)) == set()
    assert repr(pickle.loads(data)) == repr(parts)


def test_models_and_a_vocabulary_that_their_user_pickled_work_as_before(tmp_path):
    pytest.importorskip("torch")
    towns, models = pickle.loads((RELEASES["59c6341"] / "objects.pickle").read_bytes())
    assert towns.values == ["Lyon", "Osaka", "Quito"]
    for at, (model, answers) in enumerate(models):
        model.save(tmp_path / str(at))
        for one in (model, st.load(tmp_path / str(at), trust=True)):
            np.testing.assert_allclose(one.predict(pickled.COLUMNS), answers, 1e-5)


def test_each_public_name_is_found_where_the_release_defined_it():
    homes = json.loads((RELEASES["59c6341"] / "names.json").read_text())
    assert len(homes) > 100
    for public, home in homes.items():
        module, name = home.split(":")
        assert pickle.loads(f"c{module}\n{name}\n.".encode()) is pkgutil.resolve_name(public)
