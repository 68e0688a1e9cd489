"""Gradients through `torch.distributed`, with gloo in the place of NCCL."""

import contextlib
import itertools
import os
import signal
import time

import pytest

import sparktrain as st
from sparktrain import optim
from sparktrain.collective import BucketByBytes
from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.data.columns import Batch
from sparktrain.pytorch.distributed import DistributedReducer
from sparktrain.strategies.build import build_cache
from sparktrain.worker.reducer import CommConfig
from sparktrain.worker.resources import Resources
from sparktrain.worker.step import StepOptions
from tests.collective.test_processes import processes, receive
from tests.offline import arrays, errors_offline, fit_offline
from tests.problems import assert_close
from tests.pytorch.modules import RECIPES, TABLE, network, plain_loop, torch, trainer_of

GLOO = st.AllReduceOptions(communication_hint="gloo")
IN_BUCKETS = CommConfig(options=GLOO, packer=BucketByBytes(64))


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("micro_batch_size", [None, 5])
def test_it_equals_plain_pytorch(workers, micro_batch_size, device):
    recipe = RECIPES["AdamW"]
    spec = trainer_of(network(), recipe, micro_batch_size=micro_batch_size).spec
    fitted = fit_offline(spec, TABLE, epochs=8, workers=workers, comm=IN_BUCKETS)
    assert fitted.progress.devices.endswith("Gradients travel by gloo.")
    assert_close(fitted.final_weights, plain_loop(network(), recipe, 8), 1e-9)
    assert not torch.distributed.is_initialized()


def test_our_optimizer_and_ranks_without_rows():
    spec, options = trainer_of(network(), optim.LAMB(0.01)).spec, {"batch_size": 47, "epochs": 3}
    fitted = fit_offline(spec, TABLE, workers=3, comm=IN_BUCKETS, **options)
    assert_close(arrays(fitted), arrays(fit_offline(spec, TABLE, **options)), 1e-9)


@pytest.mark.parametrize("overlap", [None, False])
def test_buckets_leave_during_backward(overlap, monkeypatch):
    started, reduce = [], DistributedReducer.reduce

    def noting(self):
        started.append(self._started)
        reduce(self)

    monkeypatch.setattr(DistributedReducer, "reduce", noting)
    comm = CommConfig(options=GLOO, packer=IN_BUCKETS.packer, overlap=overlap)
    fit_offline(trainer_of(network(), optim.SGD()).spec, TABLE, epochs=3, workers=2, comm=comm)
    assert len(started) == 6
    assert (min(started[2:]) > 0) if overlap is None else not any(started)


def test_it_is_off_under_encryption():
    spec = trainer_of(network(), optim.SGD()).spec
    links = {"credentials": Credentials.create(encrypted=True), "shared_memory": False}
    with pytest.warns(UserWarning, match="gloo is not used: spark.sparktrain.encryption is on"):
        fitted = fit_offline(spec, TABLE, workers=2, comm=IN_BUCKETS, **links)
    assert fitted.progress.devices.endswith("by the ring.")


class FailsOnOneRow(torch.nn.Module):
    def forward(self, x):
        if self.training and len(x) == 1:
            raise ZeroDivisionError("the module's own complaint")
        return x


def test_an_error_on_one_rank_reaches_the_others_at_once():
    spec = trainer_of(network(FailsOnOneRow()), optim.SGD()).spec
    errors, _ = errors_offline(spec, TABLE, workers=2, batch_size=47, comm=IN_BUCKETS, timeout=150)
    assert {type(error).__name__ for error in errors} == {"ZeroDivisionError", "PeerRaisedError"}


def train_for_ever(group, pipe):
    module = torch.nn.Sequential(network(), torch.nn.Linear(3, 600), torch.nn.Linear(600, 600))
    spec = trainer_of(module, optim.SGD(0.0)).spec
    start, batch = spec.first_snapshot(), Batch(TABLE["features"], TABLE["label"])
    with contextlib.closing(build_cache(spec, IN_BUCKETS, group, Resources())) as cache:
        cache.load(start.state.fill)
        for step in itertools.count():
            local = cache.compute([[batch]], StepOptions(step, group.rank, 1.0))
            cache.apply(local, cache.reduce(local), spec.rates(start.progress.position))
            if step == 1:
                pipe.send(type(cache.reducer).__name__)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("blow", "timeout", "error", "victim"),
    [
        (signal.SIGKILL, 300, st.CollectiveError, 0),
        (signal.SIGKILL, 300, st.CollectiveError, 2),
        (signal.SIGSTOP, 10, st.CollectiveTimeoutError, 1),
    ],
)
def test_every_survivor_names_a_dead_or_frozen_rank(blow, timeout, error, victim):
    with processes(3, train_for_ever, timeout=timeout) as (ranks, pipes):
        assert [receive(pipe) for pipe in pipes] == ["DistributedReducer"] * 3
        time.sleep(0.2)
        os.kill(ranks[victim].pid, blow)
        del pipes[victim]
        assert [receive(pipe, 20) for pipe in pipes] == [(error, victim)] * 2
