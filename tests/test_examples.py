"""The examples run as programs. Those of pretrained models are in cluster/test_pretrained.py."""

import re
import runpy
import sys

import numpy as np
import pandas as pd
import pytest

from tests.conftest import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


@pytest.fixture
def example(spark, configured, monkeypatch, capsys):
    """Runs a file as `__main__` on the session that is there, and gives what it printed."""

    def run(name, *arguments):
        path = str(ROOT / "examples" / name)
        monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
        runpy.run_path(path, run_name="__main__")
        return capsys.readouterr().out

    with configured(sharedMemory=True):  # one of them sets it, and this unsets it
        yield run
    spark.catalog.clearCache()


def figure(name, printed):
    return float(re.search(rf"{name}: (\d+\.\d+)", printed)[1])


def test_the_recommender_learns_the_genres(example):
    assert figure("ROC-AUC", example("recommender.py")) > 0.95


def test_a_convolutional_network_learns_digits_from_png_files(example, tmp_path):
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    for at, (pixels, digit) in enumerate(zip(digits.images[:1000], digits.target, strict=False)):
        (folder := tmp_path / "digits" / f"digit{digit}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 15).astype(np.uint8)).save(folder / f"{at}.png")
    assert figure("images", example("images.py", tmp_path / "digits")) > 0.93


def test_two_towers_recommend_what_a_user_has_not_seen_of_their_genre(example, tmp_path):
    views = [
        (user, item, 5, 0)
        for user in range(100, 300)
        for item in np.random.default_rng(user).choice(range(user % 2, 40, 2), 10, replace=False)
    ]
    movies = [(item, f"Film {item}", 1990, f"Drama Genre{item % 2}") for item in range(40)]
    for suffix, rows in (("inter", views), ("item", movies)):
        pd.DataFrame(rows).to_csv(tmp_path / f"ml-100k.{suffix}", sep="\t", index=False)
    unseen = {*range(0, 40, 2)} - {item for user, item, _, _ in views if user == 196}
    assert {*example("two_towers.py", tmp_path).splitlines()} == {f"Film {x}" for x in unseen}


def test_one_network_learns_two_tasks(example):
    printed = example("two_tasks.py")
    assert figure("churn", printed) > 0.95
    assert figure("spend", printed) > 0.95
