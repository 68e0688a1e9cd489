"""What tells two fits apart, and what doesn't. No JVM is needed."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.fingerprint.comparison import Comparison, differences
from sparktrain.fingerprint.describer import Describer
from sparktrain.fit.copies import own_copy
from sparktrain.storage.checkpoint_format import Fingerprint, Saved
from sparktrain.storage.checkpoints import CheckpointStore
from tests.conftest import ROOT
from tests.problems import spec_of

torch = pytest.importorskip("torch")

IMPORTS = """
import argparse, collections, dataclasses, enum, functools, re, threading, types
import numpy as np, pandas as pd, pyarrow as pa, torch, sparktrain as st
from torch.nn import Linear, Module, Sequential, functional as F
from sparktrain import metrics, nn, optim
"""


def run(source):
    """What the source calls `it`, which is its last line if that is an expression."""
    *before, last = textwrap.dedent(source).strip().splitlines()
    names = {"__name__": "__main__"}
    exec("\n".join([IMPORTS, *before, f"it = {last}"]), names)
    return names["it"]


def described(value):
    if isinstance(value, torch.nn.Module | nn.Module):
        value = spec_of(value).network
    return Describer(value)(value)


def layer(body):
    return f"""
class Net(Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = Linear(2, 2), Linear(2, 2)
        {body}
    def forward(self, x):
        return self.a(x)
Net()"""


# A source with a gap, and two ways to fill it.
OTHER_FITS = [
    ("lambda x: F.gelu(x, approximate=%s)", "'none'", "'tanh'"),
    ("lambda x: x.clamp(%s=0)", "min", "max"),
    ("lambda x: x.permute(%s)", "(0, 1)", "(1, 0)"),
    ("lambda x: x in %s", "{'a', 'b'}", "{'c', 'b'}"),
    ("lambda x, y: %s", "x - y", "y - x"),
    ("lambda x, power=%s: x**power", "2", "4"),
    ("lambda x, *, power=%s: x**power", "2", "4"),
    ("SCALE = %s\nlambda x: [SCALE * one for one in x]", "1", "2"),
    ("def helper(x): return x + %s\nlambda x: helper(x)", "1", "2"),
    ("@functools.cache\ndef helper(x): return x + %s\nlambda x: helper(x)", "1", "2"),
    ("@torch.no_grad()\ndef helper(x): return x + %s\nhelper", "1", "2"),
    ("(lambda names: lambda x: [x[one] for one in names])(%s)", "['a', 'b']", "['b', 'a']"),
    ("(lambda scales: lambda x: list(scales))(%s)", "dict(a=1, b=2)", "dict(b=2, a=1)"),
    ("(lambda bend: lambda x: bend(x))(%s)", "torch.tanh", "torch.relu"),
    ("(lambda bend: lambda x: bend(x))(%s)", "np.tanh", "np.sin"),
    ("(lambda bend: lambda x: bend(x))(%s)", "np.mean", "np.median"),
    ("(lambda bend: lambda x: bend(x))(%s)", "F.gelu", "F.silu"),
    ("(lambda look: lambda x: look(x))(%s.get)", "{'a': 1}", "{'a': 2}"),
    ("functools.partial(np.take, indices=%s)", "[0, 1]", "[1, 0]"),
    ("args = argparse.Namespace(width=%s)\nlambda x: x[: args.width]", "1", "2"),
    ("own = types.ModuleType('own'); own.WIDTH = %s\nlambda x: x[: own.WIDTH]", "1", "2"),
    ("table = np.zeros(10**5); table[777] = %s\nlambda x: table[x]", "1", "2"),
    ("table = torch.zeros(999).bfloat16(); table[777] = %s\nlambda x: table[x]", "1", "2"),
    ("table = pd.DataFrame({'a': ['x', %s]})\nlambda x: table.loc[x]", "'y'", "'z'"),
    ("table = {str(n): n for n in range(999)} | {'7': %s}\nlambda x: table[x]", "1", "2"),
    ("table = collections.defaultdict(int, a=%s)\nlambda x: table[x]", "1", "2"),
    ("pa.array(%s)", "['ab', 'c']", "['a', 'bc']"),
    ("re.compile(%s).findall", "'a'", "'b'"),
    ("class Mode(enum.Enum): A, B = 1, 2\nfunctools.partial(print, Mode.%s)", "A", "B"),
    ("@dataclasses.dataclass\nclass Pad: width: int\nPad(%s)", "1", "2"),
    ("class Pad:\n WIDTH = %s\n def __call__(self): return self.WIDTH\nPad()", "1", "2"),
    ("class A:\n def f(self): return %s\nclass B(A): pass\nB()", "1", "2"),
    ("class A:\n def __init__(self): self.n = %s\nlambda: A()", "1", "2"),
    ("nn.CrossEntropyLoss([1, %s])", "1", "2"),
    ("nn.InBatchSoftmaxLoss(%s)", "1", "2"),
    ("it = nn.HuberLoss(); it.delta = %s\nit", "1", "2"),
    ("st.TorchLoss(torch.nn.HuberLoss(delta=%s))", "1", "2"),
    (
        "st.TorchLoss(torch.nn.NLLLoss(torch.ones(99).index_fill(0, torch.tensor(98), %s)))",
        "1",
        "2",
    ),
    ("st.ModelLoss(lambda x: %s)", "1", "2"),
    ("optim.SGD(0.1, schedule=optim.StepLR(%s))", "1", "2"),
    ("st.TorchOptimizer(lambda m: torch.optim.SGD(m.parameters(), %s))", "0.1", "0.2"),
    ("nn.Branches({'a': nn.Linear(2, 1), 'b': nn.Linear(2, 1)}, join=%s)", "'sum'", "'product'"),
    ("nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2, eps=%s))", "1e-3", "1e-5"),
    ("nn.Conv2d(1, 1, 3, stride=%s)", "1", "2"),
    ("nn.Embedding(3, 2, std=%s)", "1", "2"),
    ("class Own(nn.Linear):\n def forward(self, x): return x * %s\nOwn(2, 2)", "1", "2"),
    ("Sequential(Linear(2, 2), torch.nn.LeakyReLU(%s))", "0.1", "0.5"),
    ("Sequential(Linear(2, 2), torch.nn.BatchNorm1d(2).train(%s))", "True", "False"),
    (layer("self.temperature = %s"), "1.0", "2.0"),
    (
        "class A(Linear):\n def forward(self, x): self.t *= 0.9\na = A(2, 2); a.t = %s\na",
        "1.",
        "2.",
    ),
    ("Sequential(Linear(2, 2), Linear(2, 2).%s())", "half", "bfloat16"),
    (layer("self._sizes = [%s]"), "1", "2"),
    (layer("self.mask = torch.ones(2) * %s"), "1", "2"),
    (layer("self.register_buffer('mask', torch.ones(2) * %s, persistent=False)"), "1", "2"),
    (layer("self.a.register_forward_hook(lambda m, x, y: y * %s)"), "1", "2"),
    (layer("self.a.weight.register_hook(lambda grad: grad * %s)"), "1", "2"),
    (layer("self.a.weight.lr_scale = %s"), "1", "2"),
    (layer("self.f = (lambda inner: lambda x: inner(x))(self.%s)"), "a", "b"),
    (layer("%s"), "pass", "self.b.weight = self.a.weight"),
]
SAME_FITS = [
    ("def f(x):\n '%s'\n return x\nf", "Squared.", "The square."),
    ("def f(x):\n %s\n return x\nf", "", "# a comment\n"),
    ("def f(x):\n %s = x + 1\n return x\nf", "y", "z"),
    ("args = argparse.Namespace(width=1, epochs=%s)\nlambda x: x[: args.width]", "1", "2"),
    ("args = dict(width=1, epochs=%s)\nlambda x: x[: args['width']]", "1", "2"),
    ("rng = np.random.default_rng(); rng.random(%s)\nlambda: rng.random()", "1", "2"),
    ("@functools.cache\ndef f(x): return x\n%s\nlambda x: f(x)", "pass", "f(1)"),
    ("calls = 0\ndef f():\n global calls\n calls += 1\n%s\nf", "pass", "f()"),
    ("seen = {}\ndef f(x):\n seen[x] = x\n%s\nf", "pass", "f(1)"),
    ("seen = collections.Counter()\ndef f(x):\n seen[x] += 1\n%s\nf", "pass", "f(1)"),
    ("seen = []\ndef f(x): seen.append(x)\n%s\nf", "pass", "f(1)"),
    ("class A:\n n = 0\n def __call__(self): self.n += 1\na = A()\n%s\na", "pass", "a()"),
    ("pa.array(%s)", "['a', 'b']).slice(1", "['b']"),
    ("optim.Adam(%s)", "", "lr=1e-3"),
    ("nn.Sequential(nn.Linear(2, 2), nn.Dropout(%s))", "0.1", "0.2"),
    ("Sequential(Linear(2, 2), torch.nn.Dropout(%s))", "0.1", "0.2"),
    ("torch.nn.TransformerEncoderLayer(2, 1, 2, dropout=%s)", "0.1", "0.2"),
    ("Sequential(Linear(2, 2)).train(%s)", "True", "False"),
    ("st.TorchModule(Linear(2, 2), device=%s)", "'auto'", "'cpu'"),
    ("torch.nn.LSTM(2, 2)%s", "", ""),
    ("torch.nn.utils.spectral_norm(Linear(2, 2))%s", "", ""),
    ("torch.nn.utils.parametrizations.weight_norm(Linear(2, 2))%s", "", ""),
    (
        "class A(Linear):\n def forward(self, x): self.last = x\na = A(2, 2)\n%s\na",
        *("pass", "a(torch.randn(2))"),
    ),
]


@pytest.mark.parametrize(("source", "one", "other"), OTHER_FITS)
def test_what_shapes_the_result_tells_fits_apart(source, one, other):
    first, again, second = (described(run(source % gap)) for gap in (one, one, other))
    assert first == again
    assert first != second


@pytest.mark.parametrize(("source", "one", "other"), SAME_FITS)
def test_what_does_not_leaves_a_fit_the_same(source, one, other):
    assert described(run(source % one)) == described(run(source % other))


def test_an_optimizer_that_holds_the_network_is_known_by_its_code():
    def optimizer_of(rate):
        module = torch.nn.Linear(2, 2)
        given = st.TorchOptimizer(lambda _: torch.optim.SGD(module.parameters(), rate))
        spec = own_copy(spec_of(module, optimizer=given))
        describe = Describer(spec.network)
        describe(spec.network)
        return describe(spec.optimizer)

    assert optimizer_of(1) == optimizer_of(1) != optimizer_of(2)


def test_a_loss_that_holds_the_network_is_known_by_its_code_and_not_by_the_weights():
    def loss_of(factor):
        module = torch.nn.Linear(2, 2)
        spec = own_copy(spec_of(module, loss=lambda y, _: factor * module.weight.sum() + y.sum()))
        describe = Describer(spec.network)
        describe(spec.network)
        return describe(spec.loss)

    assert loss_of(1) == loss_of(1) != loss_of(2)


def test_a_helper_that_a_function_imports_as_it_runs_counts(tmp_path, monkeypatch):
    def collate(batch):
        from own_helpers import scaled

        return scaled(batch)

    def with_helper(factor):
        (folder := tmp_path / str(len(os.listdir(tmp_path)))).mkdir()
        (folder / "own_helpers.py").write_text(f"def scaled(x): return {factor} * x")
        monkeypatch.syspath_prepend(folder)
        try:
            return described(collate)
        finally:
            del sys.modules["own_helpers"]

    assert with_helper(1) == with_helper(1) != with_helper(2)


@pytest.mark.slow
def test_a_tokenizer_is_known_by_its_words_however_it_was_last_called():
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))

    def tokenizer(*words):
        model = tokenizers.models.WordLevel({x: at for at, x in enumerate(words)}, words[0])
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(model), pad_token=words[0]
        )

    used = tokenizer("?", "a", "b")
    used(["a"], padding=True, truncation=True, max_length=9)
    assert described(used) == described(tokenizer("?", "a", "b"))
    assert described(used) != described(tokenizer("?", "b", "a"))


@pytest.mark.slow
def test_another_process_with_other_hashes_and_files_gives_the_same(tmp_path):
    sources = [source % one for source, one, _ in OTHER_FITS + SAME_FITS]
    sources += ["words = {*map(str, range(99))}\nlambda x: {*words, *frozenset('abc')}"]
    sources += ["table = dict.fromkeys({*map(str, range(99))}, 1)\nlambda x: table[x]"]
    sources += [layer("self.handle = self.a.register_forward_hook(print)")]
    if importlib.util.find_spec("transformers"):
        sources += [
            "import transformers as t\nt.GenerationConfig.from_model_config(t.GPT2Config())"
        ]
    script = f"""
import json, torch
from tests.storage.test_fingerprint import described, run
torch.nn.Identity().register_forward_hook(print)
print(json.dumps([described(run(one)) for one in {sources!r}]))"""
    env = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", script]
    theirs = json.loads(subprocess.check_output(command, env=env, cwd=tmp_path, timeout=300))
    assert dict(zip(sources, theirs, strict=True)) == {x: described(run(x)) for x in sources}


def test_a_difference_is_named_by_its_place():
    trees = [{"network": described(run(layer(f"self.a.slope = {n}")))} for n in (1, 2)]
    assert list(map(str, differences(*trees))) == [
        "Its network differs at a.slope: 1 there, and 2 here."
    ]


@pytest.mark.parametrize(("name", "resumes"), [("original_module", True), ("backbone", False)])
def test_only_pefts_copy_of_a_new_head_may_be_random(name, resumes, tmp_path):
    def fit():
        parts = {name: torch.nn.Linear(2, 2).requires_grad_(False), "own": torch.nn.Linear(2, 2)}
        spec = spec_of(torch.nn.ModuleDict({"head": torch.nn.ModuleDict(parts)}))
        return spec, spec.first_snapshot()

    (_, stored), (spec, first) = fit(), fit()
    saved = Saved(stored, Fingerprint(), None, [])
    comparison = Comparison(CheckpointStore(st.Checkpoint(tmp_path)), saved)
    refusal = pytest.raises(st.ConfigurationError, match="frozen weights differ at head")
    with contextlib.nullcontext() if resumes else refusal:
        comparison.check_start(Fingerprint(), spec, first.state)


def test_a_description_is_small_and_holds_no_text_of_the_users():
    token, big = "hunter2", [np.zeros(3), pa.array(["x"]), optim.Adam(), {"a": [1.5] * 9}] * 500
    text = json.dumps(described(lambda: (token, big)))
    assert "token" in text
    assert token not in text
    assert len(text) < 5000
