"""Every form of loss takes the step that PyTorch takes on the whole batch."""

import numpy as np
import pytest
import torch
from torch.distributions import Bernoulli
from torch.nn import functional as F

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.data.columns import Batch
from sparktrain.inference.predictor import Predictor
from sparktrain.objective.objective import OutputSignature
from tests.oracle import (
    RING_WAYS,
    STEPS,
    WAYS,
    assert_same_weights,
    history_of,
    ours,
    spec_of,
    tensors,
    theirs,
)

ROWS = 23
RNG = np.random.default_rng(0)
X, SEQUENCES = RNG.normal(size=(ROWS, 3)), RNG.normal(size=(ROWS, 6, 3))
NUMBERS, CLASSES, BITS = RNG.normal(size=ROWS), RNG.integers(0, 4, ROWS), RNG.integers(0, 2, ROWS)
LENGTHS = RNG.choice([0, 1, 6], ROWS)
TOKENS = np.where(np.arange(6) < LENGTHS[:, None], RNG.integers(0, 4, (ROWS, 6)), -100)
WEIGHTS = RNG.choice([0, 0.5, 1, 3], ROWS)
CLASS_WEIGHTS = torch.tensor([1.0, 5, 0.2, 2], dtype=torch.float64)


def linear(outputs):
    return torch.nn.Linear(3, outputs).double()


def token_mean(out, y):
    return F.cross_entropy(out.flatten(0, 1), y.flatten())


def token_pair(out, y):
    return F.cross_entropy(out.flatten(0, 1), y.flatten(), reduction="sum"), (y != -100).sum()


def cox(out, times):
    at_risk = times[None, :] >= times[:, None]
    return ((out[:, 0].exp() * at_risk).sum(1).log() - out[:, 0]).mean()


def in_batch(out, y):
    return F.cross_entropy(out[:, :2] @ out[:, 2:].T, torch.arange(len(out)), reduction="none")


def squared(out, y):
    return F.mse_loss(out[:, 0], y)


def bce(out, y):
    return F.binary_cross_entropy_with_logits(out[:, 0], y.double())


# The outputs, the inputs, the labels, the loss as a user gives it, and as it is meant.
SEPARABLE = {
    "MSELoss": (1, X, NUMBERS, torch.nn.MSELoss(), squared),
    "F.mse_loss": (1, X, NUMBERS, F.mse_loss, squared),
    "sum": (
        1,
        X,
        NUMBERS,
        torch.nn.L1Loss(reduction="sum"),
        lambda o, y: (o[:, 0] - y).abs().sum(),
    ),
    "class weights": (4, X, CLASSES, *[torch.nn.CrossEntropyLoss(CLASS_WEIGHTS)] * 2),
    "tokens, classes last": (4, SEQUENCES, TOKENS, torch.nn.CrossEntropyLoss(), token_mean),
    "pair": (4, SEQUENCES, TOKENS, token_pair, token_mean),
    "built-in": (4, X, CLASSES, nn.CrossEntropyLoss(), F.cross_entropy),
}
WHOLE = {
    "rows that would broadcast": (1, X, NUMBERS, lambda o, y: (o - y) ** 2, squared),
    "mean that would broadcast": (1, X, NUMBERS, lambda o, y: F.mse_loss(o, y), squared),
    "integers for floats": (1, X, BITS, lambda o, y: F.binary_cross_entropy_with_logits(o, y), bce),
    "floats for classes": (
        4,
        X,
        CLASSES * 1.0,
        lambda o, y: F.cross_entropy(o, y),
        lambda o, y: F.cross_entropy(o, y.long()),
    ),
    "token mean": (4, SEQUENCES, TOKENS, token_mean, token_mean),
    "function with class weights": (
        4,
        X,
        CLASSES,
        *[lambda o, y: F.cross_entropy(o, y, CLASS_WEIGHTS)] * 2,
    ),
    "function that sums": (1, X, NUMBERS, *[lambda o, y: (o[:, 0] - y).abs().sum()] * 2),
    "root of a mean": (1, X, NUMBERS, *[lambda o, y: squared(o, y).sqrt()] * 2),
    "Cox": (1, X, NUMBERS, cox, cox),
    "rows that see each other": (4, X, CLASSES, in_batch, lambda o, y: in_batch(o, y).mean()),
}


def assert_exact(case, **options):
    outputs, x, y, given, meant = case
    module = linear(outputs)
    snapshot = ours(module, given, {"x": x, "label": y}, **options)
    trained, losses = theirs(module, lambda net: meant(net(torch.tensor(x)), torch.tensor(y)))
    assert_same_weights(snapshot, trained)
    assert history_of(snapshot) == pytest.approx(losses, rel=1e-9)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", SEPARABLE)
def test_a_loss_that_adds_up_is_exact_under_both_strategies(case, way):
    assert_exact(SEPARABLE[case], **WAYS[way])


@pytest.mark.parametrize("way", RING_WAYS)
@pytest.mark.parametrize("case", WHOLE)
def test_a_function_of_the_whole_batch_is_exact_in_the_ring(case, way):
    assert_exact(WHOLE[case], **RING_WAYS[way])


@pytest.mark.parametrize("case", WHOLE)
def test_dist_belief_gives_a_function_of_the_whole_batch_to_one_worker(case):
    with pytest.warns(UserWarning, match="can't see each other's rows"):
        assert_exact(WHOLE[case], **WAYS["DistBelief"])


@pytest.mark.filterwarnings("ignore:The objective needs the whole of each batch")
@pytest.mark.parametrize("options", [{}, {"outer_optimizer": optim.SGD(0.5)}])
def test_local_steps_on_a_function_of_the_whole_batch_are_those_of_one_worker(options):
    table = {"x": X, "label": NUMBERS}
    module, options = linear(1), options | {"local_steps": 2, "batch_size": 8, "validation": table}
    one, three = (ours(module, cox, table, workers=workers, **options) for workers in (1, 3))
    module.load_state_dict(tensors(one.final_weights))
    assert_same_weights(three, module)
    assert history_of(three, "val_loss")[-1] == pytest.approx(
        cox(module(torch.tensor(X)), torch.tensor(NUMBERS)).item()
    )


def test_rounds_that_overlap_are_all_taken_again_on_whole_batches():
    sizes = []

    def loss(out, y):
        sizes.append(len(out))
        return cox(out, y)

    with pytest.warns(UserWarning, match="one worker takes all the steps"):
        options = {"workers": 3, "local_steps": 1, "staleness": 2, "epochs": 5}
        snapshot = ours(linear(1), loss, {"x": X, "label": NUMBERS}, **options)
    assert history_of(snapshot, "rows") == [ROWS] * 5
    assert sizes.count(ROWS) >= 5


@pytest.mark.parametrize("way", ["workers", "micro-batches"])
def test_rows_that_look_independent_at_first_still_see_each_other(way):
    def loss(out, y):
        return (out[:, 0] - out.median() - y).abs() + out[:, 0] * out.sum()

    module = linear(1)
    torch.nn.init.zeros_(module.weight), torch.nn.init.zeros_(module.bias)
    snapshot = ours(module, loss, {"x": X, "label": NUMBERS}, **RING_WAYS[way])
    x, y = torch.tensor(X), torch.tensor(NUMBERS)
    assert_same_weights(snapshot, theirs(module, lambda net: loss(net(x), y).mean())[0])


@pytest.mark.parametrize("returned", [torch.mean, torch.clone, lambda x: (x.sum(), len(x))])
def test_a_function_is_given_only_the_batches_of_the_fit(returned):
    given = []

    def loss(out, y):
        given.append((len(out), y.shape, y.dtype))
        return returned((out - y).square())

    ours(linear(1), loss, {"x": X, "label": BITS})
    assert given == [(ROWS, (ROWS,), torch.int64)] * (1 + STEPS)


def test_the_functions_own_error_is_raised():
    with pytest.raises(RuntimeError, match="size of tensor"):
        ours(linear(2), lambda o, y: o[:5, 0] - y, {"x": X, "label": NUMBERS})


def pinball(out, y):
    gaps, levels = y - out, torch.linspace(0.1, 0.9, out.shape[1])
    return torch.maximum(levels * gaps, (levels - 1) * gaps).mean()


# The outputs, the labels, the function, and the labels that plain PyTorch would need for it.
COLUMN, FLAT = (lambda y: y[:, None].double()), (lambda y: y.reshape(-1))
LABELLED = {
    "an axis less": (1, NUMBERS[:, None], lambda o, y: (o[:, 0] - y) ** 2, FLAT),
    "computed with": (1, BITS, lambda o, y: (1 - (2 * y.float() - 1) * o.tanh()) ** 2, COLUMN),
    "cast": (1, BITS, lambda o, y: (o - (y.type_as(o) - o.mean())) ** 2, COLUMN),
    "a condition": (1, BITS, lambda o, y: torch.where(y > 0, o, -o).exp(), COLUMN),
    "some rows": (1, NUMBERS, lambda o, y: (o[y > 0] - y[y > 0]).square().mean(), COLUMN),
    "quantiles": (3, NUMBERS, pinball, COLUMN),
    "as many quantiles as rows": (ROWS, NUMBERS, pinball, COLUMN),
    "a distribution": (1, BITS, lambda o, y: -Bernoulli(logits=o).log_prob(y), COLUMN),
    "a mean of integers": (1, BITS, lambda o, y: (o - y + y.mean()) ** 2, COLUMN),
    "classes in a column": (4, CLASSES[:, None], lambda o, y: F.cross_entropy(o, y), FLAT),
    "one-hot": (4, CLASSES * 1.0, lambda o, y: (o - F.one_hot(y, 4)) ** 2, torch.Tensor.long),
    "indices": (4, CLASSES * 1.0, lambda o, y: o[range(ROWS), y].exp(), torch.Tensor.long),
    "pairs of labels": (1, NUMBERS, lambda o, y: (y[:, None] > y) * (o - o[:, 0]).exp(), FLAT),
    "pairs on purpose": (1, NUMBERS, lambda o, y: (y[:, None] - o[:, 0]).abs(), FLAT),
    "pairs of outputs": (1, NUMBERS, lambda o, y: (o[:, 0][:, None] - y).abs(), FLAT),
    "columns of pairs": (ROWS, NUMBERS, lambda o, y: (o @ o.T - y).logsumexp(1), FLAT),
}


@pytest.mark.parametrize("case", LABELLED)
def test_labels_take_the_shape_and_type_that_each_operation_needs(case):
    outputs, y, loss, needed = LABELLED[case]
    assert_exact((outputs, X, y, loss, lambda o, y: loss(o, needed(y)).mean()))


@pytest.mark.parametrize("returns", ["rows", "mean"])
def test_a_model_of_format_2_gives_its_loss_what_its_fit_did(returns):
    class InDict(torch.nn.Linear):
        def forward(self, x):
            return {"guess": super().forward(x)}

    def loss(out, y):
        losses = torch.cat([out, y.frac() + y], 1).diff().square()
        return losses if returns == "rows" else losses.mean()

    module, x, y = InDict(3, 1).double(), torch.tensor(X), torch.tensor(BITS)[:, None].double()
    spec = spec_of(module, loss)
    form = {"view": "main", "changes": [[1, "float"]], "returns": returns}
    signature = OutputSignature(shapes={"guess": [ROWS, 1]}, forms=[form], judged_shapes=[[1]])
    predictor = Predictor(
        spec.network, spec.first_snapshot().final_weights, spec.dtype, None, signature
    )
    report = predictor.totals(spec.objective, [Batch(X, BITS)], threads=1, gpu=None)
    wanted = loss(module(x)["guess"], y).mean().item()
    assert spec.objective.results(report) == pytest.approx({"loss": wanted})


def test_labels_with_fractions_are_no_classes():
    with pytest.raises(st.DataError, match="some have fractions"):
        ours(linear(4), lambda o, y: F.cross_entropy(o, y), {"x": X, "label": CLASSES / 2})


@pytest.mark.parametrize("way", ["one worker", "workers", "DistBelief"])
@pytest.mark.parametrize("case", ["Cox", "root of a mean", "function that sums"])
@pytest.mark.filterwarnings("ignore:The objective needs the whole of each batch")
def test_the_validation_loss_is_that_of_all_rows_on_any_number_of_workers(case, way):
    _, x, y, loss, _ = WHOLE[case]
    rng = np.random.default_rng(1)
    held_out = {"x": rng.normal(size=(1200, 3)), "label": rng.normal(size=1200)}
    module = linear(1)
    snapshot = ours(module, loss, {"x": x, "label": y}, validation=held_out, epochs=1, **WAYS[way])
    module.load_state_dict(tensors(snapshot.final_weights))
    inputs, labels = tensors(held_out).values()
    assert history_of(snapshot, "val_loss") == pytest.approx([loss(module(inputs), labels).item()])


@pytest.mark.parametrize("loss", [squared, lambda o, y: F.l1_loss(o, y, reduction="sum")])
def test_means_and_sums_are_exact_on_more_validation_rows_than_one_call_takes(loss, monkeypatch):
    monkeypatch.setattr("sparktrain.objective.gathering._CHUNK_ROWS", 4)
    module, table = linear(1), {"x": X, "label": NUMBERS[:, None]}
    options = {"validation": table, "workers": 2, "micro_batch_size": 2, "epochs": 1}
    snapshot = ours(module, loss, table, **options)
    module.load_state_dict(tensors(snapshot.final_weights))
    labels = torch.tensor(NUMBERS if loss is squared else table["label"])
    wanted = loss(module(torch.tensor(X)), labels).item()
    assert history_of(snapshot, "val_loss") == pytest.approx([wanted])


def test_a_costly_gather_is_told_of(monkeypatch):
    monkeypatch.setattr("sparktrain.worker.replicas._COSTLY_BYTES", 100)
    told = []
    monkeypatch.setattr("warnings.warn", lambda message, **_: told.append(message))
    assert_exact(WHOLE["Cox"], workers=2)
    assert any("gathers the outputs" in one and "(total, count)" in one for one in told)


def test_a_rank_with_no_rows_in_the_first_step_learns_the_form_from_the_others():
    assert_exact((1, X[:3], NUMBERS[:3], cox, cox), workers=4)


def weighted_tokens(out, y):
    losses = F.cross_entropy(out.transpose(1, 2), y, reduction="none").sum(1)
    return losses @ torch.tensor(WEIGHTS) / ((y != -100).sum(1).double() @ torch.tensor(WEIGHTS))


def weighted_classes(out, y):
    weights = torch.tensor(WEIGHTS) * CLASS_WEIGHTS[y]
    return F.cross_entropy(out, y, reduction="none") @ weights / weights.sum()


def weighted_squares(out, y):
    return (out[:, 0] - y) ** 2 @ torch.tensor(WEIGHTS) / WEIGHTS.sum()


def weighted_sum(out, y):
    return (out[:, 0] - y).abs() @ torch.tensor(WEIGHTS)


WEIGHTED = {
    "MSELoss": weighted_squares,
    "rows that would broadcast": weighted_squares,
    "mean that would broadcast": weighted_squares,
    "sum": weighted_sum,
    "function that sums": weighted_sum,
    "class weights": weighted_classes,
    "function with class weights": weighted_classes,
    "tokens, classes last": weighted_tokens,
    "pair": weighted_tokens,
    "token mean": weighted_tokens,
}


@pytest.mark.parametrize("way", ["one worker", "micro-batches"])
@pytest.mark.parametrize("case", WEIGHTED)
def test_row_weights_weigh_the_total_and_the_count(case, way):
    outputs, x, y, given, _ = (SEPARABLE | WHOLE)[case]
    module, table = linear(outputs), {"x": x, "label": y, "w": WEIGHTS}
    snapshot = ours(module, given, table, weight="w", validation=table, **WAYS[way])

    def loss_of(net):
        return WEIGHTED[case](net(torch.tensor(x)), torch.tensor(y))

    trained, _ = theirs(module, loss_of)
    assert_same_weights(snapshot, trained)
    assert history_of(snapshot, "val_loss")[-1] == pytest.approx(loss_of(trained).item())


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(("reduce", "factor"), [(torch.mean, 1), (lambda x: x.sum() / 2, 3)])
def test_one_weight_for_all_rows_scales_a_sum_and_no_mean(reduce, factor, rows):
    module, table = linear(1), {"x": X[:rows], "label": NUMBERS[:rows], "w": np.full(rows, 3.0)}
    snapshot = ours(module, lambda o, y: reduce((o - y).abs()), table, weight="w")
    x, y, _ = tensors(table).values()
    trained, _ = theirs(module, lambda net: factor * reduce((net(x)[:, 0] - y).abs()))
    assert_same_weights(snapshot, trained)


def test_row_weights_are_refused_where_rows_see_each_other():
    with pytest.raises(st.ConfigurationError, match="weight= can't weigh the rows"):
        ours(linear(1), cox, {"x": X, "label": NUMBERS, "w": WEIGHTS}, weight="w")


def test_a_batch_with_no_token_that_counts_changes_nothing():
    module = linear(4)
    snapshot = ours(module, token_mean, {"x": SEQUENCES, "label": 0 * TOKENS - 100}, workers=2)
    assert_same_weights(snapshot, module, 0)


def test_a_function_that_diverges_is_no_mean_of_nothing():
    with pytest.raises(st.DivergenceError):
        ours(linear(1), lambda o, y: (o[:, 0] - 100).log().mean(), {"x": X, "label": NUMBERS})


def cut_to_longest(padding):
    def collate(batch):
        longest = (batch["label"] != padding).sum(1).max()
        return {"input": batch["x"][:, :longest], "label": batch["label"][:, :longest]}

    return collate


def test_parts_are_padded_with_the_label_that_collate_pads_with():
    def loss(out, y):
        return (F.cross_entropy(out.transpose(1, 2), y, reduction="none") * (y != 3)).sum(1)

    tokens = np.where(np.arange(6) < LENGTHS[:, None] + 1, np.arange(6) % 3, 3)
    case = 4, SEQUENCES, tokens, loss, lambda o, y: loss(o, y).mean()
    assert_exact(case, collate=cut_to_longest(3), micro_batch_size=3)


def test_a_loss_that_changes_with_the_padding_of_the_parts_is_refused():
    table = {"x": SEQUENCES, "label": np.where(np.arange(6) < LENGTHS[:, None] + 1, 1, 0)}
    with pytest.raises(st.ConfigurationError, match=r"changes with the padding.*\(total, count\)"):
        options = {"collate": cut_to_longest(0), "micro_batch_size": 2}
        ours(linear(1), lambda o, y: o.std(), table, **options)


@pytest.mark.parametrize("ignored", [-100, 0])
@pytest.mark.parametrize("way", RING_WAYS)
def test_parts_that_are_padded_to_their_own_lengths_join(way, ignored):
    tokens = np.where(np.arange(6) < LENGTHS[:, None] + 1, RNG.integers(1, 4, (ROWS, 6)), ignored)

    def loss(out, y):
        return F.cross_entropy(out.flatten(0, 1), y.flatten(), ignore_index=ignored)

    assert_exact(
        (4, SEQUENCES, tokens, loss, loss), collate=cut_to_longest(ignored), **RING_WAYS[way]
    )


def test_the_second_forward_pass_repeats_dropout_and_counts_statistics_once():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout(), linear(1)).double()
    table, options = {"x": X, "label": NUMBERS}, {"micro_batch_size": 6}
    gathered = ours(module, lambda o, y: squared(o, y), table, **options)
    direct = ours(module, torch.nn.MSELoss(), table, **options)
    for name, array in direct.final_weights.items():
        np.testing.assert_allclose(gathered.final_weights[name], array, 0, 1e-12)


class Likelihood(torch.nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.log_variance, self.mean = torch.nn.Parameter(torch.zeros(()).double()), mean

    def forward(self, out, y):
        losses = (out[:, 0] - y) ** 2 / self.log_variance.exp() + self.log_variance
        return losses.mean() if self.mean else losses


@pytest.mark.filterwarnings("ignore:The objective needs the whole of each batch")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mean", [False, True])
@pytest.mark.parametrize("built_in", [False, True])
def test_the_parameters_of_a_loss_are_trained(built_in, mean, way):
    module = network = linear(1)
    if built_in:
        network = nn.Linear(3, 1)
        module.load_state_dict(
            tensors(spec_of(network, nn.MSELoss()).first_snapshot().final_weights)
        )
    snapshot = ours(network, Likelihood(mean), {"x": X, "label": NUMBERS}, **WAYS[way])
    module.loss = Likelihood(True)
    trained, _ = theirs(module, lambda net: net.loss(net(torch.tensor(X)), torch.tensor(NUMBERS)))
    assert trained.loss.log_variance != 0
    assert "loss.log_variance" in snapshot.final_weights
    assert_same_weights(snapshot, trained)


def test_parameters_of_a_loss_that_no_optimizer_covers_are_refused():
    chosen = dict.fromkeys(["weight", "bias"], optim.SGD(0.1))
    with pytest.raises(st.ConfigurationError, match=r"covers the loss's own 'loss.log_var"):
        spec_of(linear(1), Likelihood(True), optimizer=chosen).check_mapping()
    spec = spec_of(linear(1), Likelihood(True), optimizer=chosen, frozen=["loss"])
    spec.check_mapping()
    assert spec.untrained == ["loss.log_variance"]


@pytest.mark.parametrize("way", RING_WAYS)
def test_a_loss_that_uses_the_network_uses_the_replica(way):
    module = linear(1)

    def penalized(net, out, y):
        return squared(out, y) + 0.3 * net.weight.abs().sum()

    table = {"x": X, "label": NUMBERS}
    snapshot = ours(module, lambda o, y: penalized(module, o, y), table, **RING_WAYS[way])
    x, y = tensors(table).values()
    trained, losses = theirs(module, lambda net: penalized(net, net(x), y))
    assert_same_weights(snapshot, trained)
    assert history_of(snapshot) == pytest.approx(losses)


def test_a_loss_of_the_users_own_may_call_a_torch_loss():
    class Doubled(nn.Loss):
        def __init__(self):
            self.inner = st.TorchLoss(F.mse_loss)

        def __call__(self, outputs, labels):
            losses, gradient = self.inner(outputs, labels)
            return 2 * losses, 2 * gradient

    assert_exact((1, X, NUMBERS, Doubled(), lambda o, y: 2 * squared(o, y)), workers=2)


def test_a_parameter_that_nobody_trains_is_told_of():
    stray = torch.nn.Parameter(torch.ones(1))
    with pytest.warns(UserWarning, match="neither to the network nor to a loss module"):
        ours(linear(1), lambda o, y: (o[:, 0] * stray - y) ** 2, {"x": X, "label": NUMBERS})


def test_a_loss_needs_no_label():
    module = linear(3)
    snapshot = ours(module, lambda out: out.var(0).sum(), {"x": X}, label=None, workers=2)
    assert_same_weights(snapshot, theirs(module, lambda net: net(torch.tensor(X)).var(0).sum())[0])


@pytest.mark.parametrize(
    "returned",
    [lambda o, y: o.T, lambda o, y: 1.0, lambda o, y: (o, o), lambda o, y: (o.sum(), {})],
)
def test_any_other_result_is_refused(returned):
    with pytest.raises(st.DataError, match="one loss per row, a pair"):
        ours(linear(2), returned, {"x": X, "label": NUMBERS})


class Tagger(torch.nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"loss": token_mean(logits, labels), "logits": logits}


NAMED = {"features": {"x": "x", "labels": "tokens"}, "label": None}


@pytest.mark.parametrize("way", WAYS)
def test_a_models_own_loss_is_weighed_by_its_count(way):
    module, table = Tagger(3, 4).double(), {"x": SEQUENCES, "tokens": TOKENS}
    loss = st.ModelLoss(count=lambda inputs: inputs["labels"].ne(-100).sum())
    snapshot = ours(module, loss, table, validation=table, **NAMED, **WAYS[way])

    def loss_of(net):
        return net(*tensors(table).values())["loss"]

    trained, losses = theirs(module, loss_of)
    assert_same_weights(snapshot, trained)
    assert history_of(snapshot) == pytest.approx(losses)
    assert history_of(snapshot, "val_loss")[-1] == pytest.approx(loss_of(trained).item())


def test_a_models_own_loss_asks_for_a_count_and_refuses_weights():
    table = {"x": SEQUENCES, "tokens": TOKENS, "w": WEIGHTS}
    with pytest.raises(st.ConfigurationError, match="Give it a count="):
        ours(Tagger(3, 4), st.ModelLoss(), table, **NAMED)
    with pytest.raises(st.ConfigurationError, match="weight= can't weigh"):
        ours(Tagger(3, 4), st.ModelLoss(), table, weight="w", **NAMED)


def test_string_labels_are_classes_in_sorted_order():
    names = np.array(["ant", "bee", "cat", "dog"])[CLASSES].tolist()
    module = linear(4)
    snapshot = ours(module, nn.CrossEntropyLoss(), {"x": X, "label": names}, workers=3)
    trained, _ = theirs(
        module, lambda net: F.cross_entropy(net(torch.tensor(X)), torch.tensor(CLASSES))
    )
    assert_same_weights(snapshot, trained)
