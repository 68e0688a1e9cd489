"""Finding a task's GPU, and the state that torch keeps for a process or a thread."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from sparktrain.errors import ConfigurationError
from sparktrain.pytorch import torch
from sparktrain.worker.resources import GpuOffer

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_confined_to: str | None = None  # the MIG instance that this process has been given


def find_gpu(offer: GpuOffer) -> Any:
    """The offered GPU as a device of torch, or None. Python workers are reused, so ask anew."""
    if offer is None:
        return None
    if isinstance(offer, int):
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return torch.device("cuda", offer % count) if count else None
    if offer.startswith("MIG-"):
        _confine_to(offer)
    if not torch.cuda.is_available():
        raise ConfigurationError(
            f"Spark gave this task GPU {offer}, but its torch {torch.__version__} sees none. "
            'Install a CUDA build on the executors, or pass device="cpu".'
        )
    visible = [one.strip() for one in os.environ.get(_VISIBLE, "").split(",")]
    uuids = [_uuid(number) for number in range(torch.cuda.device_count())]
    return torch.device("cuda", ordinal(offer, visible, uuids))


def ordinal(address: str, visible: Sequence[str], uuids: Sequence[str]) -> int:
    """The number that CUDA has in this process for the GPU at one of Spark's addresses.

    Args:
        visible: The entries of CUDA_VISIBLE_DEVICES.
        uuids: Those of the GPUs that the process sees, in order.
    """
    if address in visible[: len(uuids)]:
        return visible.index(address)
    if address.isdigit():  # a container that shows only its own GPUs numbers them from 0
        return int(address) % len(uuids)
    start = address.removeprefix("GPU-").lower()
    found = [number for number, uuid in enumerate(uuids) if uuid.startswith(start)]
    if len(found) == 1 or len(uuids) == 1:
        return found[0] if found else 0
    raise ConfigurationError(
        f"Spark gave this task the GPU {address!r}, but it sees only {list(uuids)}. Have the "
        "discovery script print numbers, or UUIDs as `nvidia-smi -L` does."
    )


def identity(device: Any) -> str | None:
    """What tells one whole GPU from all others. An instance of MIG is no whole GPU."""
    if device.type != "cuda" or "MIG-" in os.environ.get(_VISIBLE, ""):
        return None
    return _uuid(device.index) or None


def describe(device: Any) -> str:
    if device is None or device.type != "cuda":
        return "the CPU"
    return f"{device} ({torch.cuda.get_device_name(device)})"


def make_current(device: Any) -> None:
    """Set this thread's device, so that `.cuda()` in a user's code means the task's GPU."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def reseed(device: Any, seed: int) -> None:
    """`torch.manual_seed` seeds every kind of device, which takes longer than a small step."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextlib.contextmanager
def flushing_denormals() -> Iterator[None]:
    """Round denormals to zero on this thread. Well-learned rows give them, and they slow a CPU."""
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


@contextlib.contextmanager
def default_modes() -> Iterator[None]:
    """Leave the `no_grad`, `inference_mode` and `autocast` that the calling thread may be in."""
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():
            stack.enter_context(torch.inference_mode(False))  # which turns gradients on too
        torch.autocast_increment_nesting()  # only a change tells how many the thread is in
        if torch.autocast_decrement_nesting():
            for kind in ("cpu", "cuda"):
                stack.enter_context(torch.autocast(kind, enabled=False))
            # Inside another autocast, even one that is off, torch keeps its casts of old weights.
            stack.callback(torch.clear_autocast_cache)
        yield


@contextlib.contextmanager
def borrowing_torch() -> Iterator[None]:
    """Let the user's own thread train as a worker's would, and then put torch's state back."""
    with contextlib.ExitStack() as stack:
        if "torch" in sys.modules:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                stack.callback(torch.cuda.set_device, torch.cuda.current_device())
                stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            else:  # asking would start CUDA, which has drawn nothing since `torch.manual_seed`
                stack.callback(_seed_cuda_if_started, torch.initial_seed())
            stack.enter_context(default_modes())
        yield


def release_memory() -> None:
    """torch keeps the memory of freed tensors, and an idle Python worker lives on."""
    if "torch" in sys.modules and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def _seed_cuda_if_started(seed: int) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def _uuid(number: int) -> str:
    return str(getattr(torch.cuda.get_device_properties(number), "uuid", "")).lower()


def _confine_to(instance: str) -> None:
    """A process sees one instance of MIG at most, and chooses it before CUDA starts."""
    global _confined_to
    if os.environ.get(_VISIBLE, "").split(",")[0] != instance:
        if _confined_to or torch.cuda.is_initialized():
            raise ConfigurationError(
                f"Spark gave this task the MIG instance {instance}, but its Python worker has used "
                "another, and CUDA can't change that. Set spark.python.worker.reuse to false."
            )
        os.environ[_VISIBLE] = instance
    _confined_to = instance
