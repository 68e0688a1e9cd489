"""Slots from settings. tests/cluster/test_capacity.py holds them to Spark's own count."""

import pytest

from sparktrain.runtime.spark.capacity import Capacity

GPU, TASK_GPU = "executor.resource.gpu.amount", "task.resource.gpu.amount"


def capacity(settings):
    return Capacity({f"spark.{name}": str(value) for name, value in settings.items()})


@pytest.mark.parametrize(
    ("settings", "slots"),
    [
        ({}, 16),
        ({"task.cpus": 3}, 4),
        ({"task.cpus": 0.5}, 32),
        ({"task.cpus": 0.1}, 160),
        ({GPU: 1}, 16),
        ({GPU: 1, TASK_GPU: 1}, 2),
        ({GPU: 2, TASK_GPU: 0.3}, 12),
        ({GPU: 5, TASK_GPU: 2}, 4),
        ({GPU: 2, TASK_GPU: 0.125, "task.cpus": 2}, 8),
    ],
)
def test_the_scarcest_resource_decides(settings, slots):
    two = capacity({"executor.instances": 2, "executor.cores": 8} | settings)
    assert (two.at_start(), two.of_parallelism(16)) == (slots, (slots, True))


@pytest.mark.parametrize(
    ("settings", "slots"),
    [
        ({"master": "yarn"}, 2),
        ({"master": "k8s://https://host", "executor.instances": 5}, 5),
        ({"master": "spark://host", "executor.instances": 5}, 0),
        ({"master": "spark://host", "cores.max": 10, "executor.cores": 4}, 8),
    ],
)
def test_what_each_cluster_manager_starts(settings, slots):
    assert capacity(settings).at_start() == slots


@pytest.mark.parametrize(
    ("settings", "parallelism", "count"),
    [
        ({}, 3, (3, True)),
        ({}, 2, (2, False)),
        ({"master": "local[*]", "executor.cores": 4}, 2, (2, True)),
        ({"default.parallelism": 200}, 200, (None, False)),
        ({"default.parallelism": 200, "master": "yarn"}, 200, (2, False)),
        ({"task.cpus": 2}, 9, (4, False)),
        ({GPU: 1, TASK_GPU: 1}, 64, (64, False)),
    ],
)
def test_a_default_parallelism_is_only_a_bound_where_it_leaves_doubt(settings, parallelism, count):
    assert capacity(settings).of_parallelism(parallelism) == count
