"""``summary.json``, and ``report.html``: one page that needs no other file, network or script."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.resources import files
from io import BytesIO
from typing import Any, NamedTuple

from PIL.Image import Image

from deepinv.images.gallery import Gallery
from deepinv.reporting.changes import Panel

FORMAT_VERSION = 1

Gaps = Mapping[str, Mapping[str, float]]
TableRow = tuple[str, str, str]  # a title, and the values before and after


def _embedded(picture: Image) -> str:
    buffer = BytesIO()
    picture.save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


class VerdictSection(NamedTuple):
    """A compression's before-and-after table, and what to do unless it passes.

    ``measure`` says what fidelity is. ``changes`` shows the worst of the images from ``source``.
    """

    table: list[TableRow]
    advice: str
    measure: str
    changes: list[tuple[Panel, ...]]
    source: str
    slowdown: str | None = None


def _table_lines(table: Sequence[TableRow]) -> list[str]:
    if not table:
        return []
    first, _, last = (max(map(len, column)) for column in zip(*table, strict=True))
    rows = [("", "before", "after"), *table]
    return [f"  {name:<{first}}  {before:>12}  {after:>{last}}" for name, before, after in rows]


@dataclass
class Report:
    """A finished job's ``summary``, the same in words as ``lines``, and what its page shows."""

    summary: dict[str, Any]
    lines: dict[str, str]
    rows: list[dict[str, float]]
    gallery: Gallery | None
    gaps: Gaps
    settings: str
    verdict: VerdictSection | None = None
    hides_images: bool = False
    more_charts: Mapping[str, Image] = field(default_factory=dict)

    @cached_property
    def charts(self) -> dict[str, Image]:
        from deepinv.reporting import charts  # Matplotlib takes half a second to load

        pictures = dict(self.more_charts)
        if curves := charts.curves(self.rows):
            pictures["curves"] = curves
        if tries := self.summary.get("ratio_search"):
            pictures["ratios"] = charts.by_ratio(tries, self.summary["ratio"])
        if errors := self.summary.get("layer_errors"):
            pictures["layer_errors"] = charts.by_layer({"quantized": errors}, "relative error")
        return pictures | ({"layer_gaps": charts.by_layer(self.gaps, "gap")} if self.gaps else {})

    def html(self) -> str:
        import jinja2

        environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        environment.filters["embedded"] = _embedded
        template = (files("deepinv.reporting") / "report.html.jinja").read_text(encoding="utf-8")
        return environment.from_string(template).render(
            summary=self.summary,
            lines=self.lines,
            verdict=self.verdict,
            columns=self.gallery.columns() if self.gallery else [],
            hides_images=self.hides_images,
            pictures=self.charts,
            gaps=self.gaps,
            settings=self.settings,
        )

    def text(self, more: Mapping[str, object] | None = None) -> str:
        """The summary for a terminal. A failed verdict or a slowdown leads it."""
        summary, verdict, lines = self.summary, self.verdict, []
        if verdict is not None:
            passed = summary["verdict"] == "pass"
            answer = "pass" if passed else summary["verdict"].upper()
            lines = [f"Verdict: {answer}: {summary['verdict_reason']}."]
            lines += [] if passed else [verdict.advice]
            if verdict.slowdown:
                lines.insert(0 if passed else len(lines), f"Warning: {verdict.slowdown}.")
            lines += _table_lines(verdict.table)
        lines += [f"  {name:<11}{text}" for name, text in {**self.lines, **(more or {})}.items()]
        return "\n".join(lines)

    def json(self) -> str:
        return json.dumps(self.summary, indent=2) + "\n"
