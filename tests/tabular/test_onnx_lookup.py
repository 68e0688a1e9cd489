"""ONNX's lookup of folded categories, where they need many regular expressions."""

import numpy as np
import pytest

from sparktrain.data.keys import KeyRule
from sparktrain.export.onnx.graph import Graph
from sparktrain.export.onnx.keys import spellings

onnxruntime = pytest.importorskip("onnxruntime")


def test_each_of_thousands_of_values_is_found_with_few_nodes_beside_the_matches():
    numbers = {f"town {at}": at for at in range(4500)}
    folded, graph = spellings(KeyRule(fold=True), trims=False, decomposes=True), Graph()
    text = graph.input("x", object, [], "")
    found = folded.found(graph, text, folded.patterns(numbers), graph.look_up(text, {"": -1}, -2))
    graph.output("y", found, np.int64, [])
    data = graph.to_bytes({})
    given = np.array([*(one.upper().replace(" ", "\u00a0") for one in numbers), "town"], object)
    (answers,) = onnxruntime.InferenceSession(data).run(None, {"x": given})
    assert answers.tolist() == [*numbers.values(), -2]
    kinds = [node.op_type for node in graph.onnx.load_from_string(data).graph.node]
    assert len(kinds) - kinds.count("RegexFullMatch") < 30
