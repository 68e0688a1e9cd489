"""What a user can say about a file of rows."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Where a table is, and how its text is spelled. Empty means that it is to be found out."""

    data: str = ""
    format: str = ""
    columns: list[str] = field(default_factory=list)
    encoding: str = "utf-8"
    delimiter: str = ""
    decimal: str = ""
    date_order: str = ""
    missing: list[str] = field(default_factory=list)  # in lower case
