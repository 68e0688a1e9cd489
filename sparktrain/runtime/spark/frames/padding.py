"""That the padding of a vocabulary's arrays can't be taken for an id."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sparktrain import nn
from sparktrain.data.columns import Encoding
from sparktrain.data.vocabulary import PADDING
from sparktrain.errors import ConfigurationError
from sparktrain.runtime.spark.frames.dataframes import fields_named

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def require_padding_left_out(network: nn.Module, df: DataFrame, encoding: Encoding) -> None:
    """Of the bags with room for a vocabulary of arrays, the smallest are taken to read it."""
    bags = [layer for _, layer in network.named_modules() if isinstance(layer, nn.EmbeddingBag)]
    sizes = [bag.weight.shape[0] for bag in bags]
    for name, known in encoding.vocabularies.items():
        (field,) = fields_named(df, encoding.sources[name][:1])
        size = min((size for size in sizes if size >= len(known)), default=None)
        readers = [bag for bag, own in zip(bags, sizes, strict=True) if own == size]
        for bag in readers if field.dataType.typeName() == "array" else ():
            if bag.padding_idx != PADDING:
                raise ConfigurationError(
                    f"The vocabulary of {field.name!r} pads its arrays with {PADDING}, which "
                    f"{bag!r} would take for an id. Give it padding_idx={PADDING}."
                )
