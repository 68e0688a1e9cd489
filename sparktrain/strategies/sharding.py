"""Which of a fit's tables are dealt out among the ranks."""

from __future__ import annotations

from sparktrain.errors import ConfigurationError
from sparktrain.fit.spec import TrainingSpec
from sparktrain.nn import Embedding, EmbeddingBag, ties

_LEAST_SHARDED_BYTES = 32 * 2**20  # of all tables together


def choose_sharded(spec: TrainingSpec, obstacle: str | None, *, is_large: bool) -> tuple[str, ...]:
    """The tables that ask for it, and if all together are large, those that leave it open.

    Beside a large table, a small one is sharded too, since it then needs no exchange of its own.

    Args:
        obstacle: Why the strategy can shard nothing, if that is so.
        is_large: Whether the state lies in files anyway, as a trained table's must once sharded.
    """
    wishes, sparse, possible = _wishes(spec), ties.sparse_parameters(spec.root), []
    for name, wish in wishes.items():
        why = obstacle or _obstacle_of_table(spec, name, is_sparse=name in sparse)
        if wish and why:
            raise ConfigurationError(
                f"{name!r} has sharded=True, but {why}. Change that, or leave out sharded=, so "
                "that every worker holds the whole table."
            )
        if wish is not False and not why:
            possible.append(name)
    suitable = [name for name in possible if is_large or name not in spec.optimizers]
    nbytes = sum(spec.parameters[name].size for name in suitable) * spec.dtype.itemsize
    by_size = suitable if nbytes > _LEAST_SHARDED_BYTES else []
    return tuple(name for name in possible if wishes[name] or name in by_size)


def _wishes(spec: TrainingSpec) -> dict[str, bool | None]:
    """Each table's `sharded`."""
    wishes: dict[str, bool | None] = {}
    for prefix, layer in spec.root.named_modules():
        if not isinstance(layer, Embedding | EmbeddingBag):
            continue
        name = spec.owners[f"{prefix}.weight".lstrip(".")]
        given = {wishes.get(name), layer.sharded} - {None}
        if len(given) > 1:
            raise ConfigurationError(
                f"Of the layers that share {name!r}, one has sharded=True and another "
                "sharded=False. Give them the same."
            )
        wishes[name] = given.pop() if given else None
    return wishes


def _obstacle_of_table(spec: TrainingSpec, name: str, *, is_sparse: bool) -> str | None:
    if not is_sparse:
        return "its gradient is dense, by sparse=False or by a tie to another kind of layer"
    if name not in spec.routes:
        return (
            "its ids aren't known before the forward pass. They must be an input of the network, "
            "with only nn.Branches and nn.Sequential around the layer, and no layer before it"
        )
    if name in spec.optimizers and spec.optimizers[name].is_foreign:
        return "its optimizer is torch's, which needs the whole table"
    return None
