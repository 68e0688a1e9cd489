"""The worker count of a fit that was given none."""

from __future__ import annotations

from sparktrain.data.shards.plan import BatchPlan
from sparktrain.runtime.base import Platform


def default_workers(
    platform: Platform,
    slots: int,
    batch_size: int,
    rows: int | None = None,
    *,
    batch_rows_per_worker: int = 1,
) -> int:
    """A worker for each slot, as far as the batch and the data give each enough rows."""
    most = min(slots, batch_size // batch_rows_per_worker)
    if rows is not None:
        most = min(most, rows // platform.least_rows_per_worker)
    return max(1, most)


def workers_for(platform: Platform, plan: BatchPlan, slots: int) -> int:
    """`default_workers` for a fit that has read its rows."""
    return default_workers(platform, plan.busy_workers(slots), plan.batch_size, plan.rows)
