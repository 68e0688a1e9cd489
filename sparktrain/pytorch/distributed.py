"""Summing the dense gradient with `torch.distributed`, under the control of our own group."""

from __future__ import annotations

import collections
import datetime
import os
import secrets
import threading
from concurrent.futures import Future
from typing import Any

from sparktrain._util.arrays import Array
from sparktrain.collective import Group
from sparktrain.collective.cross_tower.ops import check_packer
from sparktrain.collective.group import all_gather_trees
from sparktrain.collective.rendezvous import addresses
from sparktrain.fit.spec import TrainingSpec
from sparktrain.pytorch import devices
from sparktrain.pytorch.device_array import as_tensor
from sparktrain.worker.reducer import CommConfig, Reducer
from sparktrain.worker.step import OnFinal

_NO_LIMIT_SECONDS = 30 * 24 * 3600
_CLOSING_SECONDS = 1.0


class DistributedReducer(Reducer):
    """A `Reducer` that all-reduces the gradient where it lies, bucket by bucket during backward.

    torch is waited for only once our own barrier has shown that every rank has come. So a rank
    that is slow, dead or has raised is found and named as in the ring. The process group is
    private, so it leaves torch's default group to the user, and ends with the round.

    Args:
        backend: "nccl" or "gloo".
    """

    def __init__(
        self, spec: TrainingSpec, comm: CommConfig, group: Group, gradient: Array, backend: str
    ) -> None:
        self._group = group
        self._backend, self._mesh = backend, group.engine.mesh
        self._timeout = comm.options.timeout_seconds
        self._flat = as_tensor(gradient)
        self._packs = check_packer(comm.packer).cut(spec.dense_sizes, spec.dtype.itemsize)
        self._overlaps = comm.overlap is not False and not comm.obstacle_to_overlap(spec)
        self._started = 0
        self._pending: collections.deque[Any] = collections.deque()
        self._held: list[Any] = []  # the process group, so that `close` can hand it over
        self._connect()

    def overlap(self) -> OnFinal | None:
        return self._start_from if self._overlaps else None

    def close(self) -> None:
        """gloo waits for its operations as it ends, which a frozen peer holds up."""

        def end() -> None:
            while self._held:
                if self._backend == "nccl":
                    self._held[-1].abort()
                self._held.pop()

        self._pending.clear()
        closing = threading.Thread(target=end, name="sparktrain-closing", daemon=True)
        closing.start()
        closing.join(_CLOSING_SECONDS)

    def _start_from(self, final_from: int) -> None:
        for start, stop in self._packs[self._started :]:
            if start < final_from:
                return
            self._started += 1
            with self._mesh.blaming_peers(self._backend):
                self._pending.append(self._held[0].allreduce([self._flat[start:stop]]))

    def reduce(self) -> None:
        self._start_from(0)
        self._started = 0
        self._group.barrier()
        while self._pending:
            work = self._pending.popleft()
            self._mesh.await_other(work.is_completed, self._backend, self._timeout)
            with self._mesh.blaming_peers(self._backend):
                work.wait()

    def _connect(self) -> None:
        """Rank 0 runs torch's store, whose address travels over our links."""
        group, endpoint = self._group, self._group.endpoint
        server = addresses.listen(endpoint.host, None) if group.rank == 0 else None
        own = [endpoint.host, server.getsockname()[1], secrets.token_hex(16)] if server else []
        host, port, prefix = all_gather_trees(group, own)[0]
        descriptor = server.detach() if server else None
        connected: Future[None] = Future()

        def connect() -> None:
            try:
                self._held.append(self._process_group(host, port, prefix, descriptor))
                connected.set_result(None)
            except BaseException as error:
                connected.set_exception(error)

        # On a thread, since torch would not hear that a peer has died meanwhile.
        threading.Thread(target=connect, name="sparktrain-connecting", daemon=True).start()
        self._mesh.await_other(connected.done, self._backend, self._timeout)
        with self._mesh.blaming_peers(self._backend):
            connected.result()

    def _process_group(self, host: str, port: int, prefix: str, descriptor: int | None) -> Any:
        import torch.distributed as dist

        group, endpoint = self._group, self._group.endpoint
        limit = self._mesh.timeout if self._timeout is None else self._timeout
        # Longer than ours, which says more, and doesn't end the process as NCCL's does.
        timeout = datetime.timedelta(seconds=2 * limit + 10 if limit else _NO_LIMIT_SECONDS)
        store = dist.TCPStore(
            host,
            port,
            group.size,
            is_master=descriptor is not None,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=descriptor,
        )
        if self._backend == "nccl":
            if endpoint.interface:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", endpoint.interface)
            kind, options = dist.ProcessGroupNCCL, dist.ProcessGroupNCCL.Options()
        else:
            kind, options = dist.ProcessGroupGloo, dist.ProcessGroupGloo._Options()
            options._devices = [kind.create_device(hostname=endpoint.host)]
        options._timeout = timeout
        devices.make_current(self._flat.device)
        made = kind(dist.PrefixStore(prefix, store), group.rank, group.size, options)
        made.allreduce([self._flat.new_zeros(1)]).wait()  # NCCL connects at its first operation
        return made
