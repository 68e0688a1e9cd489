"""A bag that would average a vocabulary's padding is refused."""

import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain import nn, optim


def test_only_the_bag_of_a_vocabulary_needs_a_padding_index():
    rows = [{"tags": [str(at % 2)] * (at % 3), "raw": [at, at], "label": 0.5} for at in range(8)]
    df = pa.Table.from_pylist(rows)
    tags = st.Vocabulary.fit(df, "tags")

    def fit(**options):
        bags = {"tags": nn.EmbeddingBag(len(tags), 1, **options), "raw": nn.EmbeddingBag(8, 1)}
        trainer = st.Trainer(
            nn.Branches(bags, join="sum"), loss=nn.MSELoss(), optimizer=optim.SGD()
        )
        return trainer.fit(df, features={"tags": tags, "raw": "raw"}, verbose=False)

    with pytest.raises(st.ConfigurationError, match=r"'tags' pads its arrays.*padding_idx=0"):
        fit()
    assert fit(padding_idx=0).weights["tags.weight"][0] == 0
