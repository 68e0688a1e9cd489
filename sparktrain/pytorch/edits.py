"""Noticing that the user's code changes a torch module's parameters."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sparktrain._util.arrays import Array
from sparktrain.nn.module import Context
from sparktrain.pytorch.tensors import Tracked

_FIRST_PASS_BYTES = 64 * 2**20
_listeners: dict[int, Any] = {}  # by the id of each parameter that is watched: what to call


class EditWatcher:
    """Tells `Context.edits` before a parameter may change, and after it has.

    torch counts the changes in place, but not those through `.data`, so that attribute tells of
    its use. A parameter is kept before each pass once it has changed, and so are the small ones
    in the first pass.

    Args:
        expected: The parameters that the module's settings say will change.
        remembered: For code that is set up once, and may hold on to a parameter's `.data`: the
            values that it has changed so far. Those count as changed each time, as do later ones.
    """

    def __init__(
        self,
        tracked: Sequence[Tracked],
        context: Context,
        *,
        expected: Iterable[Any] = (),
        remembered: Iterable[Array] | None = None,
    ) -> None:
        self._tracked, self._context, self._remembers = tracked, context, remembered is not None
        known = {id(one) for one in (*expected, *(remembered or ()))}
        self._suspects = {
            at for at, one in enumerate(tracked) if {id(one.theirs), id(one.ours.value)} & known
        }
        self._touched: set[int] = set()
        self._modes_seen: set[bool] = set()
        self._on_touch = {
            id(one.theirs): functools.partial(self._touch, at) for at, one in enumerate(tracked)
        }
        self._kinds = [
            (x.theirs, x.theirs.__class__, _watched(x.theirs.__class__)) for x in tracked
        ]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if (edits := self._context.edits) is None:
            yield
            return
        for at in self._suspects | self._small_ones():
            edits.keep(self._tracked[at].ours.value)
        versions = [one.theirs._version for one in self._tracked]
        self._touched = set(self._suspects if self._remembers else ())
        _listeners.update(self._on_touch)
        for theirs, _, watched in self._kinds:
            theirs.__class__ = watched
        try:
            yield
        finally:
            for theirs, kind, _ in self._kinds:
                theirs.__class__ = kind
                del _listeners[id(theirs)]
            for at, one in enumerate(self._tracked):
                if at in self._touched or one.theirs._version != versions[at]:
                    one.bring_home()
                    self._suspects.add(at)
                    edits.note(one.ours.value)

    def _small_ones(self) -> set[int]:
        if self._context.training in self._modes_seen:
            return set()
        self._modes_seen.add(self._context.training)
        small, room = set(), _FIRST_PASS_BYTES
        for nbytes, at in sorted((x.ours.value.nbytes, at) for at, x in enumerate(self._tracked)):
            if (room := room - nbytes) >= 0:
                small.add(at)
        return small

    def _touch(self, at: int) -> None:
        assert self._context.edits
        self._touched.add(at)
        self._context.edits.keep(self._tracked[at].ours.value)


@functools.cache
def _watched(kind: Any) -> Any:
    """A subclass that tells before its `.data` is read or set."""
    import torch

    def read(self: Any) -> Any:
        _listeners.get(id(self), tuple)()
        return kind.data.__get__(self)

    def write(self: Any, value: Any) -> None:
        _listeners.get(id(self), tuple)()
        kind.data.__set__(self, value)

    def copied(self: Any, memo: dict[int, Any]) -> Any:
        other = kind.__deepcopy__(self, memo)
        other.__class__ = kind
        return other

    members: dict[str, Any] = {"data": property(read, write), "__deepcopy__": copied}
    if kind is torch.Tensor:  # as in TorchScript. What is computed of it mustn't get the subclass
        members["__torch_function__"] = torch.nn.Parameter.__torch_function__
    return type(kind)(kind.__name__, (kind,), members)
