"""Counting the bytes that cross between the host and a device, with the CPU as that device."""

import contextlib

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Traffic(TorchDispatchMode):
    """The host's memory is all that numpy can see. A tensor anywhere else is on the device.

    An operation that reads or writes the host's memory counts for those bytes, and so does
    showing a device's tensor to numpy. It counts only within `counting`, on that thread.
    """

    def __init__(self, monkeypatch: pytest.MonkeyPatch):
        super().__init__()
        self.bytes = 0
        self._on_host = {}  # by address. They are kept, so that no address is used again
        from_numpy, to_numpy = torch.from_numpy, torch.Tensor.numpy

        def noting_numpy(tensor, **options):
            self.bytes += 0 if self._is_on_host(tensor) else tensor.nbytes
            return to_numpy(tensor, **options)

        monkeypatch.setattr(torch, "from_numpy", lambda array: self._noted(from_numpy(array)))
        monkeypatch.setattr(torch.Tensor, "numpy", noting_numpy)
        for owner, name, at in ((torch, "tensor", 0), (torch.Tensor, "new_tensor", 1)):
            monkeypatch.setattr(owner, name, self._noting_upload(getattr(owner, name), at))

    @contextlib.contextmanager
    def counting(self):
        self.bytes = 0
        with self:
            yield

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten._local_scalar_dense.default:
            self.bytes += 8
        elif not function.is_view:
            tensors = [one for one in tree_leaves((args, kwargs)) if torch.is_tensor(one)]
            self.bytes += sum(one.nbytes for one in tensors if self._is_on_host(one))
        return result

    def _noted(self, tensor):
        self._on_host[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    def _is_on_host(self, tensor):
        return not tensor.is_sparse and tensor.untyped_storage().data_ptr() in self._on_host

    def _noting_upload(self, function, at):
        def upload(*args, **kwargs):
            self.bytes += np.asarray(args[at]).nbytes
            return function(*args, **kwargs)

        return upload
