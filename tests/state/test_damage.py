"""Seeded mutations of the stored files. Each gives an error or an earlier checkpoint."""

import random
import shutil
import warnings

import pytest

import sparktrain as st
from tests.problems import bits
from tests.state import treat_as_large
from tests.state.fits import COLUMNS, manifests, network, rows, trainer

FITTING, ROWS = trainer(network(ids=900)), rows(64, ids=900)


def mutate(path, rng):
    data = bytearray(path.read_bytes())
    # Most of a file is values, and the header is where a reader is most easily misled.
    at = rng.randrange(min(len(data), rng.choice([8, 300, len(data)])))
    kind = rng.choice(["flip", "flip", "cut", "grow", "zero", "remove"])
    if kind == "remove":
        path.unlink()
        return
    if kind == "flip":
        data[at] ^= 1 << rng.randrange(8)
    elif kind == "cut":
        del data[at:]
    elif kind == "grow":
        data.insert(at, 65 + rng.randrange(26))
    else:
        data[at:] = b"\xff" + bytes(len(data) - at - 1)
    path.write_bytes(data)


@pytest.fixture(scope="module", params=["small", "large"])
def stored(request, tmp_path_factory):
    """A folder with three checkpoints and a model, and the bits of four epochs."""
    folder = tmp_path_factory.mktemp("stored")
    with pytest.MonkeyPatch.context() as patched:
        if request.param == "large":
            treat_as_large(patched)
        checkpoint = st.Checkpoint(folder / "run", keep=3)
        FITTING.fit(ROWS, epochs=3, checkpoint=checkpoint, **COLUMNS).save(folder / "model")
        yield folder, bits(FITTING.fit(ROWS, epochs=4, **COLUMNS).weights)


@pytest.mark.slow
def test_a_damaged_checkpoint_gives_an_earlier_one_or_an_error(stored, tmp_path):
    (folder, calm), outcomes = stored, set()
    needs = [set(one["index"]["files"]) for one in manifests(folder / "run")]
    for seed in range(30):
        rng, run = random.Random(seed), shutil.copytree(folder / "run", tmp_path / str(seed))
        name = rng.choice(sorted(needs[-1]))
        mutate(run / "slices" / name, rng)
        whole = [2 * (at + 1) for at, names in enumerate(needs) if name not in names]
        outcomes.add(bool(whole))
        if not whole:
            with pytest.raises(st.StorageError, match=f"{name} is (damaged|missing)"):
                FITTING.fit(ROWS, epochs=4, checkpoint=run, **COLUMNS)
            continue
        with pytest.warns(UserWarning, match=f"{name} is .* Resuming from"):
            model = FITTING.fit(ROWS, epochs=4, checkpoint=run, **COLUMNS)
        assert (model.history.events[0]["step"], bits(model.weights)) == (whole[-1], calm)
    assert outcomes == {True, False}


@pytest.mark.slow
def test_a_damaged_manifest_never_gives_other_weights(stored, tmp_path):
    folder, calm = stored
    for seed in range(15):
        run = shutil.copytree(folder / "run", tmp_path / str(seed))
        mutate(run / "step-000000000006/checkpoint.json", random.Random(seed))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = FITTING.fit(ROWS, epochs=4, checkpoint=run, **COLUMNS)
        assert (model.history.events[0]["step"], bits(model.weights)) == (4, calm)


@pytest.mark.parametrize("use", ["predict", "save", "initial"])
def test_damaged_weights_are_never_used(stored, tmp_path, use):
    for seed in range(30):
        path = shutil.copytree(stored[0] / "model", tmp_path / str(seed))
        mutate(path / "weights.safetensors", random.Random(seed))
        with pytest.raises(st.StorageError, match=r"weights\.safetensors"):
            model = st.load(path)
            if use == "predict":
                model.predict(ROWS)
            elif use == "save":
                model.save(tmp_path / "copy")
            else:
                FITTING.fit(ROWS, initial=model, **COLUMNS)
    assert not list(tmp_path.glob("copy/*"))
