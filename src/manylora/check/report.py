"""What a check found, for people and as JSON."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Literal

from manylora.adapters import Change

Verdict = Literal["ok", "refused", "ignored", "differs", "no_effect", "inconclusive"]

_MEASURES = {
    "generate": "Mean logprob gap",
    "classify": "Mean logit gap",
    "embed": "Mean relative embedding distance",
}
_REFERENCES = {
    "base": "the base",
    "peft": "PEFT",
    "merged": "the merged model",
    "without_tower": "PEFT without the tower's part",
}
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(kw_only=True)
class Report:
    verdict: Verdict = "inconclusive"
    summary: str = ""
    problems: list[str] = field(default_factory=list)
    base: str
    adapter: str
    checked: str
    """"manylora", or the server's URL."""
    task: str | None = None
    digest: str | None = None
    rank: int | None = None
    bytes: int | None = None
    parameters: int | None = None
    """What is kept in memory."""
    vocab_size: int | None = None
    labels: list[str] = field(default_factory=list)
    placed: dict[str, str] = field(default_factory=dict)
    gaps: dict[str, float | None] = field(default_factory=dict)
    image_gaps: dict[str, float | None] = field(default_factory=dict)
    """The same for the tokens after a picture, if one was shown."""
    tolerance: float | None = None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps({"format": 1, "ok": self.verdict == "ok", **asdict(self)}, indent=2)

    def to_text(self) -> str:
        facts = {
            "adapter": self.adapter,
            "base": self.base + (f" ({self.task})" if self.task else ""),
            "digest": self.digest,
            "rank": self.rank,
            "size": self.bytes
            and f"{self.bytes:,} bytes of files, {self.parameters:,} parameters in memory",
            "labels": ", ".join(self.labels),
        }
        blocks = [[f"{name:9}{value}" for name, value in facts.items() if value]]
        if self.placed:
            blocks.append(
                [f"Placed on {len(self.placed)} modules:", *_columns(_by_layers(self.placed))]
            )
        if self.gaps:
            heading = (
                f"{_MEASURES[self.task or '']} from {self.checked} (tolerance {self.tolerance:g}) "
                "to:"
            )
            blocks.append([heading, *_gap_lines(self.gaps)])
        if self.image_gaps:
            blocks.append(["After a picture, to:", *_gap_lines(self.image_gaps)])
        blocks.append(
            [
                *(f"Warning: {line}" for line in self.warnings),
                *(f"Note: {line}" for line in self.notes),
            ]
        )
        verdict = self.verdict.upper().replace("_", " ")
        blocks.append([f"{verdict}: {self.summary}", *(f"  - {line}" for line in self.problems)])
        return "\n\n".join("\n".join(block) for block in blocks if block)


def describe(change: Change) -> str:
    parts = [
        change.a is not None and f"{'LoRA' if change.scale is None else 'DoRA'} rank {change.rank}",
        change.slices is not None and f"{int(change.slices[:, 0].count_nonzero())} experts",
        change.weight is not None and f"own weight {list(change.weight.shape)}",
        change.size and f"resized to {change.size}",
        change.rows is not None and f"{len(change.rows)} own rows",
        change.bias is not None and "own bias",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def _gap_lines(gaps: Mapping[str, float | None]) -> list[str]:
    rows = [
        (_REFERENCES[name], "not comparable" if gap is None else f"{gap:.6f}")
        for name, gap in gaps.items()
    ]
    return _columns(rows)


def _by_layers(placed: Mapping[str, str]) -> list[tuple[str, str]]:
    """One line for the same change to the same module of many layers."""
    groups: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for name, what in placed.items():
        number = _LAYER_NUMBER.search(name)
        groups[_LAYER_NUMBER.sub("*", name, count=1), what] += [int(number[0])] if number else []
    return [
        (name.replace("*", f"[{_ranges(layers)}]"), what) for (name, what), layers in groups.items()
    ]


def _ranges(numbers: list[int]) -> str:
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ",".join(
        str(a) if a == b else f"{a}-{b}" for a, b in zip(sorted(starts), sorted(ends), strict=True)
    )


def _columns(rows: list[tuple[str, str]]) -> list[str]:
    width = max(len(left) for left, _ in rows)
    return [f"  {left:{width}}  {right}" for left, right in rows]
