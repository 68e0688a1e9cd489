"""The parser of the link between a worker and the driver."""

import io
import json
import pickle
import struct
import sys

import numpy as np
import pytest

from sparktrain.runtime.link import messages
from sparktrain.runtime.spark.frames.dataframes import blob_array
from sparktrain.state.training import Section, StateKey, StateSlice


def parse(data, most_bytes=1000):
    stream, arrays = io.BytesIO(data), {}

    def read_into(view):
        if stream.readinto(view) < len(view):
            raise EOFError("the parser waited for bytes that it should have refused")

    message = messages.read_message(read_into)
    for place in messages.place_slices(message, arrays, most_bytes):
        read_into(place)
    return message, arrays


def framed(text):
    return struct.pack("<I", len(text)) + text


W, A, B = (StateKey(Section.WEIGHTS, name) for name in "wab")


def test_slices_arrive_in_their_places():
    whole = np.arange(6, dtype=np.float32)
    slices = [StateSlice(W, (2, 3), 4, whole[4:]), StateSlice(W, (2, 3), 0, whole[:4])]
    slices += [StateSlice.whole(A, np.array(7)), StateSlice.whole(B, np.empty(0))]
    message, arrays = parse(b"".join(messages.encode({"kind": "snapshot"}, slices)))
    assert message["kind"] == "snapshot"
    np.testing.assert_array_equal(arrays[W], whole.reshape(2, 3), strict=True)
    assert (arrays[A], arrays[B].size) == (7, 0)


def test_an_absurd_length_is_refused_before_it_is_read():
    with pytest.raises(messages.BadMessageError, match="claims 4294967295 bytes"):
        parse(b"\xff\xff\xff\xff")


@pytest.mark.parametrize(
    "text",
    [b"", b"[]", b"{}", b'{"slices": 3}', b"[" * 100_000, pickle.dumps({"slices": []})],
    ids=["empty", "list", "no slices", "bad slices", "deep", "pickle"],
)
def test_text_that_is_not_a_message(text):
    with pytest.raises(messages.BadMessageError, match="not ours"):
        parse(framed(text))


@pytest.mark.parametrize(
    "slices",
    [
        [[W, [2**50], 0, 1, "float32"]],
        [[W, [2**32, 2**32], 0, 1, "float32"]],
        [[W, [10**400, 1.0], 0, 1, "float32"]],
        [[W, ["a", 2**50], 0, 1, "float32"]],
        [[W, [-4], 0, 1, "float32"]],
        [[A, [200], 0, 0, "float32"], [B, [200], 0, 0, "float32"]],
        [[W, [4], 0, 2**50, "float32"]],
        [[W, [4], 3, 2, "float32"]],
        [[W, [4], -2, 1, "float32"]],
        [[W, [4], 0, -1, "float32"]],
        [[W, [4], 0, 4, "object"]],
        [[W, [4], 0, 4, "(2,f8"]],
        [[W, [4], 0, 0, "float32"], [W, [4], 0, 4, "float64"]],
        [[W, [4]]],
        [None],
        [[["nowhere", "w", ""], [4], 0, 4, "float32"]],
    ],
)
def test_a_bad_array_is_refused_before_it_is_read(slices):
    with pytest.raises(messages.BadMessageError, match="bad array"):
        parse(framed(json.dumps({"slices": slices}).encode()))


@pytest.mark.parametrize("count", [0, 1, 3])
def test_blobs_are_let_go_with_their_array(count):
    blob = np.arange(5, dtype=np.uint8)
    references = sys.getrefcount(blob)
    assert blob_array([blob] * count).to_pylist() == [blob.tobytes()] * count
    assert sys.getrefcount(blob) == references
