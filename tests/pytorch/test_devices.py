"""Finding the GPU, and choosing how gradients travel."""

import os
from types import SimpleNamespace

import pytest

import sparktrain as st
from sparktrain import optim
from sparktrain.collective.group import Endpoint
from sparktrain.pytorch import devices
from sparktrain.pytorch.placement import RankDevices, choose_backend
from sparktrain.worker.reducer import CommConfig
from sparktrain.worker.resources import Resources
from tests.offline import fit_offline
from tests.pytorch.modules import TABLE, network, torch, trainer_of

UUIDS = ["aa11-x", "bb22-y", "bb33-z"]


@pytest.fixture
def three_gpus(monkeypatch):
    """What torch says of CUDA on a machine with three."""
    cuda = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: False,
        device_count=lambda: 3,
        get_device_properties=lambda number: SimpleNamespace(uuid=UUIDS[number]),
    )
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(devices, "_confined_to", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize(
    ("address", "visible", "expected"),
    [
        ("2", "", 2),
        ("5", "4,5,7", 1),
        ("0", "2, 1, 0", 2),
        ("GPU-BB22-y", "", 1),
        ("GPU-bb3", "0,1,2", 2),
        ("GPU-cc", "GPU-dd,GPU-cc,GPU-ee", 1),
    ],
)
def test_sparks_address_becomes_cudas_number(address, visible, expected, three_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.find_gpu(address) == torch.device("cuda", expected)


@pytest.mark.parametrize("address", ["GPU-bb", "GPU-ff"])
def test_a_uuid_that_names_no_one_gpu_is_refused(address, three_gpus):
    with pytest.raises(st.ConfigurationError, match="sees only"):
        devices.find_gpu(address)


def test_a_process_keeps_to_one_instance_of_mig(three_gpus):
    device = devices.find_gpu("MIG-one")
    assert (device.index, os.environ["CUDA_VISIBLE_DEVICES"]) == (0, "MIG-one")
    assert devices.identity(device) is None
    assert devices.find_gpu("MIG-one") == device
    with pytest.raises(st.ConfigurationError, match=r"spark\.python\.worker\.reuse"):
        devices.find_gpu("MIG-other")


def test_only_in_local_mode_do_tasks_take_gpus_that_spark_did_not_give(three_gpus):
    found = [devices.find_gpu(Resources(local_task=task).gpu()) for task in range(4)]
    assert [device.index for device in found] == [0, 1, 2, 0]
    assert devices.find_gpu(Resources().gpu()) is None
    assert devices.find_gpu(Resources(1, ("2",), local_task=0).gpu()).index == 2


def test_a_fit_that_must_have_a_gpu_is_refused_without_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    spec = trainer_of(st.TorchModule(network(), device="cuda"), optim.SGD()).spec
    with pytest.raises(st.ConfigurationError, match="this task has no GPU"):
        fit_offline(spec, TABLE)
    monkeypatch.setattr("tests.offline.Resources", lambda: Resources(1, ("0",)))
    with pytest.raises(st.ConfigurationError, match="Install a CUDA build"):
        fit_offline(spec, TABLE)
    on_cpu = trainer_of(st.TorchModule(network(), device="cpu"), optim.SGD()).spec
    assert fit_offline(on_cpu, TABLE).progress.devices == "Computing on the CPU."


def ranks(*identities, backends=("nccl", "gloo")):
    return [RankDevices("", True, identity, backends) for identity in identities]


def hinted(hint, **options):
    return CommConfig(options=st.AllReduceOptions(communication_hint=hint), **options)


def test_nccl_is_the_default_where_every_rank_has_a_gpu_of_its_own():
    assert choose_backend(CommConfig(), Endpoint(), ranks("a", "b")) == "nccl"
    assert choose_backend(hinted("ring"), Endpoint(), ranks("a", "b")) is None
    assert choose_backend(hinted("nccl"), Endpoint(), ranks("a")) is None


@pytest.mark.parametrize(
    ("why", "options", "endpoint", "everyone"),
    [
        ("encryption is on", {}, Endpoint(is_encrypted=True), ranks("a", "b")),
        ("portRange", {}, Endpoint(has_port_range=True), ranks("a", "b")),
        ("compression=", {"compression": "bfloat16"}, Endpoint(), ranks("a", "b")),
        ("GPU of its own", {}, Endpoint(), ranks("a", "a")),
        ("GPU of its own", {}, Endpoint(), ranks("a", None)),
        ("built without it", {}, Endpoint(), ranks("a", "b", backends=["gloo"])),
    ],
)
def test_otherwise_it_is_the_ring(why, options, endpoint, everyone, recwarn):
    assert choose_backend(CommConfig(**options), endpoint, everyone) is None
    assert not recwarn
    with pytest.warns(UserWarning, match=f"NCCL is not used: .*{why}"):
        assert choose_backend(hinted("nccl", **options), endpoint, everyone) is None
