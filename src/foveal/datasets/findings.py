"""What a check says about a data set."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Findings:
    """`errors` stop training; `warnings` name what is skipped or suspect; `notes` say what was assumed."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    """Counts, sizes and full lists of files, as JSON values."""

    @property
    def ok(self) -> bool:
        """Whether the data can be trained on."""
        return not self.errors

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **self.facts, "errors": self.errors, "warnings": self.warnings, "notes": self.notes}
