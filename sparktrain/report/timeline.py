"""Where a fit's time went, by rank."""

from __future__ import annotations

import contextlib
import json
import socket
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sparktrain._util import html
from sparktrain.errors import StorageError
from sparktrain.report.verdict import verdict
from sparktrain.storage.locations import Location, local_path, redact
from sparktrain.storage.spark_defaults import require_lasting
from sparktrain.worker.timing import DRIVER, PHASES, Interval, PhaseTimes

_MOST_SPANS = 200_000  # later ones count only in the totals


class Timeline:
    """A fit's time, as `model.timeline`. It is not saved with the model.

    Work that was lost with a worker is left out.
    """

    def __init__(self) -> None:
        self._totals: dict[tuple[int, str], PhaseTimes] = {}
        self._stretches: list[tuple[int, str, list[Interval]]] = []
        self._room = _MOST_SPANS
        self._began = self._ended = time.time()

    @property
    def ranks(self) -> list[dict[str, Any]]:
        """For each rank and host: "rank", "host", the "rows" trained on, and seconds by phase."""
        return [
            {"rank": one.rank, "host": one.host, "rows": one.rows, **one.seconds}
            for one in self._workers
        ]

    @property
    def summary(self) -> str:
        """What limited the fit, in a sentence or two."""
        return verdict(self._workers, self._ended - self._began)

    def to_pandas(self) -> Any:
        """`ranks` as a pandas frame."""
        import pandas

        return pandas.DataFrame(self.ranks, columns=["rank", "host", "rows", *PHASES])

    def save(self, path: Location) -> None:
        """Write a local file in the Trace Event format, which ui.perfetto.dev opens."""
        if (local := local_path(path)) is None:
            raise StorageError(
                f"A timeline is saved to a local file, not to {redact(path)}. Name one."
            )
        require_lasting(path)
        try:
            Path(local).write_text(json.dumps({"traceEvents": list(self._events())}))
        except OSError as error:
            raise StorageError(f"Could not write {path}: {error.strerror}.") from None

    def __repr__(self) -> str:
        if not self._workers:
            return self.summary
        table = self.to_pandas().to_string(index=False, float_format="{:.2f}".format)
        return f"{table}\n{self.summary}"

    def _repr_html_(self) -> str:
        rows = [
            (
                one.rank,
                one.host,
                one.rows,
                *(f"{one.seconds.get(phase, 0):.2f} s" for phase in PHASES),
            )
            for one in self._workers
        ]
        return html.table(("rank", "host", "rows", *PHASES), rows) + html.paragraph(self.summary)

    @property
    def _workers(self) -> list[PhaseTimes]:
        return [times for (rank, _), times in sorted(self._totals.items()) if rank != DRIVER]

    def add(self, stretches: Iterable[PhaseTimes]) -> None:
        self._ended = time.time()
        for times in stretches:
            total = self._totals.setdefault(
                (times.rank, times.host), PhaseTimes(times.rank, times.host)
            )
            total.rows += times.rows
            total.steps += times.steps
            for phase in PHASES:
                total.seconds[phase] += times.seconds[phase]
            if times.spans and self._room > 0:
                self._stretches.append((times.rank, times.host, times.spans))
                self._room -= len(times.spans)

    def followed_by(self, later: Timeline) -> Timeline:
        """The time of this fit and of one that went on from it."""
        both = Timeline()
        both.add([*self._totals.values(), *later._totals.values()])
        both._stretches = [*self._stretches, *later._stretches]
        both._began, both._ended = self._began, later._ended
        return both

    @contextlib.contextmanager
    def on_driver(self, name: str) -> Iterator[None]:
        began = time.time()
        yield
        self.add([PhaseTimes(DRIVER, socket.gethostname(), spans=[(name, began, time.time())])])

    def _events(self) -> Iterator[dict[str, Any]]:
        """A process a rank. Rounds that overlap get a thread each, or Perfetto would drop them."""
        free_from: dict[int, list[int]] = {}
        for rank, host, spans in self._stretches:
            ticks = [(name, self._ticks(start), self._ticks(end)) for name, start, end in spans]
            if rank not in free_from:
                name = "driver" if rank == DRIVER else f"rank {rank} ({host})"
                yield {"ph": "M", "name": "process_name", "pid": rank + 2, "args": {"name": name}}
            lanes = free_from.setdefault(rank, [])
            lane = next((at for at, free in enumerate(lanes) if free <= ticks[0][1]), len(lanes))
            lanes[lane : lane + 1] = [ticks[-1][2]]
            place = {"ph": "X", "pid": rank + 2, "tid": 1000 * (rank + 2) + lane}
            for name, start, end in ticks:
                if end > start:
                    event = {"name": name, "ts": start, "dur": end - start, "args": {"host": host}}
                    yield place | event

    def _ticks(self, when: float) -> int:
        return max(round((when - self._began) * 1e6), 0)  # a host's clock may be behind
