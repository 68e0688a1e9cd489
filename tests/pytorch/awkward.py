"""Small torch modules with awkward parts, and awkward optimizers. Workers import this.

A part is a function that gives a layer from 4 numbers to 4. A module that closes over itself can't
be copied for the oracle, so each is simply made twice from one seed.
"""

import copy
import functools
import types
import warnings
import weakref

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

WIDTH = 4
PARTS = {}
OPTIMIZERS = {}


def part(function):
    PARTS[function.__name__] = function
    return function


def optimizer(function):
    OPTIMIZERS[function.__name__] = function
    return function


def linear():
    return nn.Linear(WIDTH, WIDTH, dtype=torch.float64)


def numbers(*shape):
    return torch.randn(*shape or (WIDTH,), dtype=torch.float64)


class Layer(nn.Module):
    """A linear layer, `inner`, after `compute(self, x)`."""

    def __init__(self, compute=lambda self, x: x, buffers=(), transient=(), **members):
        super().__init__()
        self.compute, self.inner = compute, linear()
        for name, member in members.items():
            setattr(self, name, member)
        for name, tensor in (dict(buffers) | dict(transient)).items():
            self.register_buffer(name, tensor, persistent=name in buffers)

    def forward(self, x):
        return self.inner(self.compute(self, x))

    def scaled(self, factor, x):
        return factor * self.side(x)


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


def network(*names):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the old weight_norm and TorchScript are deprecated
        return nn.Sequential(*(PARTS[name]() for name in names), nn.Tanh(), linear())


# Hooks


@part
def masked_gradient():
    layer, mask = linear(), torch.eye(WIDTH, dtype=torch.bool)
    layer.weight.register_hook(lambda gradient: gradient * mask)
    return layer


@part
def clipped_gradient():
    """Neither is linear, so neither may run on a part of the batch."""
    layer = linear()
    layer.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    layer.bias.register_hook(lambda gradient: gradient / gradient.norm())
    return layer


@part
def hook_after_accumulation():
    def decay(parameter):
        parameter.grad.add_(parameter, alpha=0.5).sign_()

    layer = linear()
    layer.weight.register_post_accumulate_grad_hook(decay)
    layer.bias.register_post_accumulate_grad_hook(lambda one: setattr(one, "grad", None))
    return layer


@part
def hook_that_reads_other_weights():
    layer = linear()
    layer.weight.register_hook(lambda gradient: gradient * layer.bias.sigmoid())
    return layer


@part
def hook_that_mends_a_gradient():
    layer = Layer(lambda self, x: x + self.root.abs().sqrt(), root=nn.Parameter(0 * numbers()))
    layer.root.register_hook(lambda gradient: gradient.nan_to_num(0.0, 0.0, 0.0))
    return layer


@part
def hook_on_a_sparse_table():
    table = nn.Embedding(2, WIDTH, sparse=True, dtype=torch.float64)
    table.weight.register_hook(lambda gradient: gradient.coalesce().tanh() * 3)
    return Layer(lambda self, x: x + self.table((x[:, 0] > 0).long()), table=table)


@part
def forward_hooks():
    layer = Layer(side=linear())
    layer.inner.register_forward_pre_hook(lambda _, given: given[0] * layer.side.bias)
    layer.inner.register_forward_hook(lambda _, given, result: result + layer.side(given[0]))
    return layer


@part
def backward_hook():
    layer = Layer(lambda self, x: self.side(x), side=linear())
    layer.inner.register_full_backward_hook(lambda _, below, above: (-2 * below[0],))
    return layer


@part
def state_dict_hook():
    def rename(_, state, prefix, metadata):
        state[f"{prefix}renamed"] = state.pop(f"{prefix}count")

    def count(self, x):
        self.count += self.training
        return x / (1 + self.count)

    layer = Layer(count, buffers={"count": torch.tensor(0)})
    layer.register_state_dict_post_hook(rename)
    return layer


# Code that reaches the module


@part
def closure():
    layer = Layer(side=linear())
    layer.compute = lambda _, x: layer.side(x).tanh()
    return layer


@part
def closures_that_share_a_list():
    seen = []
    layer = Layer(lambda self, x: self.side(x) * self.seen.pop(), side=linear(), seen=seen)
    layer.side.register_forward_hook(lambda _, given, result: seen.append(result.sigmoid()))
    return layer


@part
def default_argument_and_partial():
    layer = Layer(side=linear(), other=linear())
    halved = functools.partial(layer.scaled, 0.5)
    layer.compute = lambda _, x, weight=layer.other.weight: halved(x) @ weight
    return layer


@part
def global_of_a_notebook():
    scope = {"__name__": "__main__", "layer": Layer(side=linear())}
    exec("layer.compute = lambda _, x: sum(layer.side(x * n) for n in (1, 2))", scope)
    return scope["layer"]


@part
def replaced_forward():
    layer = Layer(side=linear())
    layer.usual = layer.forward
    layer.forward = types.MethodType(lambda self, x: self.usual(x) + self.side(x), layer)
    return layer


@part
def class_that_closes_over_its_layer():
    side = linear()

    class Closing(Layer):
        def forward(self, x):
            return super().forward(side(x))

    return Closing(side=side)


@part
def weak_reference():
    layer = Layer(lambda self, x: self.friend()(x), side=linear())
    layer.friend = weakref.ref(layer.side)
    return layer


# Parameters


class Doubled(nn.Parameter):
    def doubled(self):
        return 2 * self


@part
def parameter_with_a_class_and_attributes():
    layer = Layer(lambda self, x: x * self.gain.doubled() + self.gain.shift)
    layer.gain = Doubled(numbers())
    layer.gain.shift, layer.gain.rate = numbers(), 0.02
    return layer


@part
def tied():
    layer = Layer(lambda self, x: self.side(x), side=linear())
    layer.side.weight = layer.inner.weight
    return layer


@part
def views_of_a_parameter():
    layer = Layer(lambda self, x: x @ self.turned + self.row)
    layer.turned, layer.row = layer.inner.weight.t(), layer.inner.weight.data[1]
    return layer


@part
def no_gradient():
    return Layer(lambda self, x: x * self.cut.bias.detach(), cut=linear(), unused=linear())


@part
def weight_norm():
    return parametrizations.weight_norm(linear())


@part
def old_weight_norm():
    return nn.utils.weight_norm(linear())


@part
def own_parametrization():
    class Symmetric(nn.Module):
        def forward(self, weight):
            return weight + weight.T

    return parametrize.register_parametrization(linear(), "weight", Symmetric())


@part
def pruned():
    return prune.l1_unstructured(linear(), "weight", 0.5)


@part
def script_with_a_hook():
    script = torch.jit.script(nn.Sequential(linear()))
    weight = next(script.parameters())
    weight.register_hook(lambda gradient: gradient.triu())
    return Layer(lambda self, x: self.script(x) + weight.sum(0), script=script)


@part
def recurrent():
    cell = nn.GRU(1, WIDTH, batch_first=True, dtype=torch.float64)
    return Layer(lambda self, x: self.cell(x[..., None])[0][:, -1], cell=cell)


# Types


def _pairs(x):
    return torch.view_as_complex(x.reshape(-1, 2, 2))


def _turned(self, x):
    return torch.view_as_real(_pairs(x) * self.turn).flatten(1)


@part
def complex_parameter():
    return Layer(_turned, turn=nn.Parameter(_pairs(numbers())[0]))


@part
def complex_buffers():
    saved, transient = _pairs(numbers())[0], _pairs(numbers())[0].cfloat()
    return Layer(
        lambda self, x: _turned(self, x) * self.size.abs().sum(),
        buffers={"turn": saved},
        transient={"size": transient},
    )


@part
def integer_and_boolean_parameters():
    return Layer(
        lambda self, x: x[:, self.order].masked_fill(self.drop, 0) * (self.large % 7),
        order=frozen(torch.tensor([3, 1, 0, 2], dtype=torch.int32)),
        drop=frozen(torch.tensor([False, True, False, False])),
        large=frozen(torch.tensor(2**62 + 1)),
    )


@part
def frozen_in_less_precision():
    return Layer(
        lambda self, x: x * (self.a * self.a / 3) + (self.b / 3).double() + self.c / 3,
        a=frozen(numbers().half()),
        buffers={"b": numbers().bfloat16(), "c": numbers().float()},
    )


@part
def tensor_attributes():
    graph = torch.eye(WIDTH, dtype=torch.float64).roll(1, 0).to_sparse()
    return Layer(
        lambda self, x: (self.graph @ x.T).T * self.scale + self.shifts["near"],
        scale=numbers(),
        shifts={"near": numbers()},
        buffers={"graph": graph},
    )


# State outside the state_dict


@part
def counter():
    def warm_up(self, x):
        self.calls += self.training
        return x * self.calls / (self.calls + 1)

    return Layer(warm_up, calls=0)


@part
def running_means():
    def follow(self, x):
        result = x - self.first - self.second
        if self.training:
            self.first.lerp_(x.detach().mean(0), 0.5)
            self.second = 0.5 * self.second + x.detach().square().mean(0)
        return result

    return Layer(follow, transient={"first": numbers()}, second=0.0)


@part
def cache():
    def cached(self, x):
        if self.length < WIDTH:
            self.length, self.ramp = WIDTH, torch.arange(WIDTH)
        self.last = x
        return x * self.ramp

    return Layer(cached, length=1, transient={"ramp": torch.arange(1)})


# Optimizers, each for a network that begins with the part `averaged`


def _both(self, x):
    return (self.side(x) + self.average(x) * self.ramp + self.shadow) * self.temperature


@part
def averaged():
    side, buffers = linear(), {"shadow": numbers(), "ramp": torch.tensor(1)}
    average = copy.deepcopy(side).requires_grad_(False)
    return Layer(_both, buffers, side=side, average=average, temperature=1.0)


@optimizer
def rates_from_attributes(module):
    groups = [{"params": [x], "lr": getattr(x, "rate", 0.05)} for x in module.parameters()]
    return torch.optim.SGD(groups, momentum=0.9)


@optimizer
def hook_on_frozen_weights_and_buffers(module):
    layer = module[0]
    slow, fast = layer.average.bias.data, layer.side.bias.data

    @torch.no_grad()
    def follow(*_):
        slow.lerp_(fast, 0.3)
        layer.average.weight.lerp_(layer.side.weight, 0.3)
        layer.shadow = layer.shadow + layer.side.bias
        layer.ramp += 1

    def constrain(*_):
        layer.inner.weight.data.clamp_(-0.3, 0.3)

    made = torch.optim.SGD(module.parameters(), 0.05, momentum=0.5)
    made.register_step_post_hook(follow)
    made.register_step_pre_hook(constrain)
    return made


@optimizer
def function_that_adds_a_gradient_hook(module):
    module[0].side.weight.register_hook(torch.sign)
    return torch.optim.SGD(module.parameters(), 0.05)


@optimizer
def count_in_an_attribute(module):
    class Slowing(torch.optim.SGD):
        taken = 0

        def step(self):
            self.taken += 1
            self.param_groups[0]["lr"] = 0.1 / self.taken
            super().step()

    return Slowing(module.parameters())


@optimizer
def function_that_sets_weights(module):
    module[0].average.load_state_dict(module[0].inner.state_dict())
    return hook_on_frozen_weights_and_buffers(module)


@optimizer
def hook_on_an_attribute(module):
    made = torch.optim.SGD(module.parameters(), 0.05)
    made.register_step_post_hook(
        lambda *_: setattr(module[0], "temperature", 0.8 * module[0].temperature)
    )
    return made


@optimizer
def hook_with_variables(module):
    steps, past = 0, torch.optim.swa_utils.AveragedModel(copy.deepcopy(module[0].side))
    sums = {"bias": torch.zeros(WIDTH, dtype=torch.float64)}

    def follow(*_):
        nonlocal steps
        steps += 1
        past.update_parameters(module[0].side)
        module[0].average.load_state_dict(past.module.state_dict())
        sums["bias"] += module[0].inner.bias.data
        module[0].shadow.copy_(sums["bias"] / steps)

    made = torch.optim.SGD(module.parameters(), 0.05)
    made.register_step_post_hook(follow)
    return made


@optimizer
def hook_that_calls_eval(module):
    module[0].temperature = 0.5

    def stop_ramp(*_):
        module[0].ramp += module[0].side.training
        module[0].side.train(bool(module[0].ramp < 3))

    made = torch.optim.SGD(module.parameters(), 0.05)
    made.register_step_post_hook(stop_ramp)
    return made


class TailAverage(torch.optim.SGD):
    """It steps only after `train()`, and `eval()` moves the weights halfway to their past mean."""

    is_training = False

    @torch.no_grad()
    def step(self):
        assert self.is_training
        super().step()
        for one in self._stepped():
            self.state[one]["past"] = self.state[one].get("past", one).lerp(one, 0.25)

    def train(self):
        self._move(-1.0, is_training=True)

    def eval(self):
        self._move(0.5, is_training=False)

    def _stepped(self):
        return [one for one in self.param_groups[0]["params"] if one.requires_grad]

    def _move(self, share, is_training):
        for one in self._stepped() if is_training != self.is_training and self.state else ():
            one.data.lerp_(self.state[one]["past"], share)
        self.is_training = is_training


class SlowAndFast(torch.optim.Optimizer):
    """Its `state_dict` has neither the other optimizer's state nor the slow weights."""

    def __init__(self, fast):
        super().__init__(fast.param_groups, fast.defaults)
        self.fast, self.pull = fast, torch.ones((), dtype=torch.float64)
        self.slow = [one.detach().clone() for one in fast.param_groups[0]["params"]]

    def step(self):
        self.fast.step()
        self.pull *= 0.8
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            fast.data.copy_(slow.lerp_(fast.data, self.pull))


@optimizer
def around_another(module):
    trained = [one for one in module.parameters() if one.requires_grad]
    return SlowAndFast(torch.optim.SGD(trained, 0.1, momentum=0.9))


@optimizer
def with_modes(module):
    return TailAverage(module.parameters(), 0.1)
