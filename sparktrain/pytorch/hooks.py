"""The hooks on a bound torch module: the user's on gradients, and our own.

Through ours it tells of its layers, as `nn.Sequential` does. That is what lets a replica give up
when it is late, and send gradients during backward.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from sparktrain.errors import ConfigurationError
from sparktrain.nn.module import Context, Parameter


class _Deferred(NamedTuple):
    """A hook that does nothing when torch calls it. It keeps its place, so handles still work."""

    hook: Callable[[Any], Any]

    def __call__(self, _: Any) -> None:
        pass


def defer_hooks(parameters: Iterable[Any]) -> None:
    """A hook that clips a gradient must see the whole batch's, and a backward pass has a part."""
    for one in parameters:
        for hooks in filter(None, (one._backward_hooks, one._post_accumulate_grad_hooks)):
            hooks.update(
                {key: _Deferred(x) for key, x in hooks.items() if not isinstance(x, _Deferred)}
            )


def has_deferred_hooks(parameter: Any) -> bool:
    return bool(
        _deferred(parameter._backward_hooks) or _deferred(parameter._post_accumulate_grad_hooks)
    )


def run_deferred_hooks(parameter: Any, gradient: Any) -> None:
    """As a backward pass would. The result is left in `parameter.grad`."""
    import torch

    with torch.no_grad():
        for hook in _deferred(parameter._backward_hooks):
            gradient = gradient if (changed := hook(gradient)) is None else changed
        parameter.grad = gradient
        for hook in _deferred(parameter._post_accumulate_grad_hooks):
            hook(parameter)


def _deferred(hooks: dict[int, Any] | None) -> list[Callable[[Any], Any]]:
    return [one.hook for one in (hooks or {}).values() if isinstance(one, _Deferred)]


class LayerHooks:
    """Calls `Context.between_layers` after each submodule, and after each parameter's gradient.

    Reentrant checkpointing runs several backward passes in one, each of which may add to a
    gradient. So the first pass only watches, and a gradient counts as final only in a module that
    has added to each of them once.

    Attributes:
        final: The parameters whose gradient has been stored and reported in this pass.
    """

    def __init__(
        self,
        module: Any,
        trained: Iterable[tuple[Parameter, Any]],
        context: Context,
        store: Callable[[Parameter, Any], None],
    ) -> None:
        import torch

        self.final: set[Parameter] = set()
        self._context, self._store = context, store
        self._seen: set[Parameter] = set()
        self._saw_whole_pass = False
        self._adds_twice = False
        for layer in module.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                layer.register_forward_hook(self._after_forward)
        for ours, theirs in trained:
            theirs.register_post_accumulate_grad_hook(functools.partial(self._after_gradient, ours))

    def begin_backward(self) -> None:
        self._seen.clear()
        self.final.clear()

    def end_backward(self) -> None:
        self._saw_whole_pass = True

    def _after_forward(self, *_: object) -> None:
        if self._context.between_layers:
            self._context.between_layers(())

    def _after_gradient(self, ours: Parameter, theirs: Any) -> None:
        if ours in self.final:
            raise ConfigurationError(
                "The torch module added to a gradient that it had finished in earlier steps, as "
                "reentrant checkpointing may. Pass use_reentrant=False to torch's checkpoint."
            )
        self._adds_twice |= ours in self._seen
        self._seen.add(ours)
        if not (between_layers := self._context.between_layers):
            return
        if not self._saw_whole_pass or self._adds_twice or ours.sparse:
            between_layers(())
        else:
            self._store(ours, theirs.grad)
            self.final.add(ours)
            between_layers([ours])
