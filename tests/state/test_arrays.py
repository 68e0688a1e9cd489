"""References to arrays, and the files that they lie in."""

import pickle

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as some

from sparktrain import nn, optim
from sparktrain.fit.spec import TrainingSpec
from sparktrain.nn import binding
from sparktrain.runtime.ranks import assign_ranks
from sparktrain.state.arrays import Extent, Hand, Patch, StoredArray, chunks_of, join_arrays, load
from sparktrain.state.files import StateFile
from sparktrain.state.safetensors import Layout, list_arrays
from sparktrain.state.training import Section, StateKey
from sparktrain.worker.changes import TableShare
from tests.problems import bits

KEY = StateKey(Section.WEIGHTS, "table")
ARRAYS = {
    "flags": np.array([True, False, True]),
    "count": np.array(7),
    "half": np.arange(3, dtype=np.float16),
    "nothing": np.zeros((0, 4), np.float32),
    'na\xefve/"name"': np.arange(6.0).reshape(2, 3).T,
}


def file_of(data):
    file = StateFile.in_memory("file", bytes(data), "", "file")
    file.is_verified = True
    return file


def bytes_in(layout):
    return b"".join(map(bytes, layout.chunks()))


def test_safetensors_reads_our_files_and_we_read_its():
    assert bits(safetensors.numpy.load(bytes_in(Layout(ARRAYS)))) == bits(ARRAYS)
    theirs = safetensors.numpy.save({x: y.copy() for x, y in ARRAYS.items()}, {"by": "them"})
    ours = {name: load(array) for name, array in list_arrays(file_of(theirs)).items()}
    assert bits(ours) == bits(ARRAYS)
    assert {x: y.shape for x, y in ours.items()} == {x: y.shape for x, y in ARRAYS.items()}


@settings(max_examples=60)
@given(some.data(), some.integers(1, 30), some.integers(1, 4), some.sampled_from([8, 40, 2**20]))
def test_any_span_of_a_patched_array_has_its_newest_values(data, rows, width, chunk_bytes):
    old = np.arange(rows * width, dtype=float).reshape(rows, width)
    numbers = np.array(sorted(data.draw(some.sets(some.integers(0, rows - 1), min_size=1))))
    layout = Layout({"old": old, "numbers": numbers, "new": -old[numbers]})
    file, at, cut = file_of(bytes_in(layout)), layout.offsets, data.draw(some.integers(0, old.size))
    extents = Extent(file, at["old"] + 8 * cut, cut, old.size), Extent(file, at["old"], 0, cut)
    patch = Patch(file, at["numbers"], at["new"], len(numbers), numbers[0], numbers[-1])
    stored = StoredArray(old.shape, old.dtype, extents, (patch,))
    old[numbers] *= -1
    start = data.draw(some.integers(0, old.size))
    values = np.empty(
        data.draw(some.integers(0, old.size - start)), data.draw(some.sampled_from("fd"))
    )
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("sparktrain.state.arrays.CHUNK_BYTES", chunk_bytes)
        stored.read_into(start, values)
    assert stored.is_whole
    assert values.tolist() == old.ravel()[start : start + len(values)].tolist()


@settings(max_examples=60)
@given(some.data(), some.integers(1, 20), some.integers(1, 3), some.integers(2, 5))
def test_any_span_of_a_dealt_table_comes_from_its_hands(data, rows, width, size):
    table, parts = np.arange(rows * width, dtype=float).reshape(rows, width), []
    for rank in range(size):
        own = table[rank::size]
        numbers = np.flatnonzero([data.draw(some.booleans()) for _ in own])
        layout = Layout({"old": own.copy(), "numbers": numbers, "new": -own[numbers]})
        file, at = file_of(bytes_in(layout)), layout.offsets
        ends = numbers[[0, -1]].tolist() if len(numbers) else None
        patches = (Patch(file, at["numbers"], at["new"], len(numbers), *ends),) if ends else ()
        stored = StoredArray(own.shape, own.dtype, (Extent(file, at["old"], 0, own.size),), patches)
        parts.append({KEY: stored.as_hand(Hand(rank, size, rows))})
        own[numbers] *= -1
    whole, start = join_arrays(parts)[KEY], data.draw(some.integers(0, table.size))
    assert (whole.is_whole, join_arrays(parts[1:])[KEY].is_whole) == (True, False)
    whole.read_into(start, values := np.empty(data.draw(some.integers(0, table.size - start))))
    assert values.tolist() == table.ravel()[start : start + len(values)].tolist()
    assert load(whole.hand(size - 1)).tolist() == table[size - 1 :: size].tolist()


def first_weights(layer, seed=0):
    spec = TrainingSpec(network=layer, loss=nn.MSELoss(), optimizer=optim.SGD(0.1), seed=seed)
    return spec.first_snapshot().state.weights["weight"]


@pytest.mark.parametrize("layer", [nn.Embedding(100, 7, padding_idx=36), nn.Linear(7, 100)])
def test_first_weights_are_the_same_however_they_are_divided(layer, large, monkeypatch):
    monkeypatch.setattr(binding, "_BLOCK", 256)  # which ends within the padding's row
    drawn = pickle.loads(pickle.dumps(first_weights(layer)))
    whole = load(drawn)
    assert drawn.is_portable
    for workers in (2, 3, 7):
        edges = np.linspace(0, 700, workers + 1).astype(int)
        parts = [np.concatenate([*chunks_of(drawn, *edges[at : at + 2])]) for at in range(workers)]
        assert np.concatenate(parts).tolist() == whole.ravel().tolist()
    assert len(np.unique(whole[whole != 0])) == 700 - 7 * isinstance(layer, nn.Embedding)
    assert whole[36].any() != isinstance(layer, nn.Embedding)
    assert not np.array_equal(whole, load(first_weights(layer, seed=1)))


def test_a_parameter_of_one_block_starts_as_in_every_release():
    expected = np.random.default_rng([3, *b"weight"]).standard_normal((2**18, 16), np.float32)
    assert np.array_equal(load(first_weights(nn.Embedding(2**18, 16), seed=3)), expected)


def test_a_users_initializer_is_given_the_whole_shape_on_the_driver(large, monkeypatch):
    monkeypatch.setattr(binding, "_BLOCK", 4)
    layer = nn.Linear(5, 5)
    layer.weight = nn.Parameter((5, 5), lambda rng, shape: np.eye(*shape))
    assert not first_weights(layer).is_portable
    assert load(first_weights(layer)).tolist() == np.eye(5).tolist()


@settings(max_examples=60)
@given(some.data(), some.booleans())
def test_pinned_rows_are_read_as_they_were_whatever_updates_come_between(data, is_patch):
    table = np.arange(120.0).reshape(60, 2)
    share, before = TableShare("table", {KEY: table}, range(10, 50), is_steady=True), table.copy()
    numbers = np.arange(11, 50, 3) if is_patch else share.rows
    read, touched = [], set()
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("sparktrain.worker.changes._LEAST_SAVED_BYTES", 0)
        share.pin(lambda: read.extend(chunks))
        patched.setattr("sparktrain.state.arrays.CHUNK_BYTES", 48)
        chunks = chunks_of(share.read(KEY, numbers))
        while (chunk := next(chunks, None)) is not None:
            read.append(chunk)
            updated = sorted(data.draw(some.sets(some.integers(0, 59), max_size=4)))
            share.note_change(np.array(updated, int))
            table[updated] += 1000
            touched.update(updated)
    assert np.concatenate(read).tolist() == before[numbers].ravel().tolist()
    assert share.changed_rows().tolist() == sorted(touched & set(share.rows))


@pytest.mark.parametrize(
    ("claims", "ranks"),
    [
        ([[1], [2], [0]], [1, 2, 0]),
        ([[0, 2], [1], [0, 2]], [0, 1, 2]),
        ([[0, 1], [0]], [1, 0]),
        ([[], [0], []], [1, 0, 2]),
    ],
)
def test_tasks_take_the_ranks_whose_rows_their_executors_have(claims, ranks):
    assert assign_ranks(claims) == ranks
