"""What the checks find, and the report that is made of it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

_ONLY_IN_JSON = "bytes_per_second", "ignored_settings"


@dataclass
class Findings:
    """What the checks have found so far.

    Attributes:
        facts: By their keys in the JSON report.
        problems: What makes a fit fail or go wrong.
        notes: What may surprise, though a fit can run.
    """

    facts: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def report(self) -> dict[str, Any]:
        shown = {key: value for key, value in self.facts.items() if key not in _ONLY_IN_JSON}
        shown["executors"] = "\n".ljust(21).join(self.facts.get("executors", ["unknown"]))
        lines = [f"{key.replace('_', ' '):20}{value}" for key, value in shown.items()]
        lines += [f"Note: {one}" for one in self.notes]
        lines += [f"Problem: {one}" for one in self.problems] or ["No problem found."]
        text = "\n".join(lines)
        return {"text": text, **self.facts, "notes": self.notes, "problems": self.problems}


def cause_of(error: BaseException) -> str:
    """The last error that a Python or Java traceback names, as one line."""
    named = re.findall(r"(?:Error|Exception): (.*\S)", str(error))
    lines = named[-1:] or str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:400].rstrip(".")
