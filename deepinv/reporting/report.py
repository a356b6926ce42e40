"""``summary.json``, and ``report.html``: one page that needs no other file, network or script."""

import base64
import json
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.resources import files
from io import BytesIO
from typing import Any, NamedTuple

import torch
import yaml
from PIL.Image import Image

from deepinv.distributed.collectives import broadcast_object
from deepinv.distributed.machine import processor_name
from deepinv.errors import collected_warnings
from deepinv.events.job import Job, Row
from deepinv.images.gallery import Gallery, shared
from deepinv.images.provenance import MEASURED_FOLDER
from deepinv.privacy import shareable_settings, shareable_text
from deepinv.reporting.changes import Panel
from deepinv.version import __version__

FORMAT_VERSION = 1

Gaps = Mapping[str, Mapping[str, float]]


def _embedded(picture: Image) -> str:
    buffer = BytesIO()
    picture.save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


class VerdictSection(NamedTuple):
    """A compression's rows of (title, before, after), and what to do unless it passes.

    ``measure`` says what fidelity is. ``changes`` shows the worst of the images from ``source``.
    """

    table: list[tuple[str, str, str]]
    advice: str
    measure: str
    changes: list[tuple[Panel, ...]]
    source: str
    slowdown: str | None = None


@dataclass
class Report:
    """A finished job's ``summary``, the same in words as ``lines``, and what its page shows.

    People pass it on, so ``of`` leaves out secrets, absolute paths and real images.
    """

    summary: dict[str, Any]
    lines: dict[str, str]
    rows: list[Row]
    gallery: Gallery | None
    gaps: Gaps
    settings: str
    verdict: VerdictSection | None = None
    hides_images: bool = False
    more_charts: Mapping[str, Image] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        job: Job,
        results: Mapping[str, Any],
        lines: Mapping[str, str],
        gaps: Gaps | None = None,
        verdict: VerdictSection | None = None,
    ) -> "Report":
        """Rank 0's figures, on every rank. ``gaps`` are by default the last ones logged."""
        options, model = job.plan, job.networks["model"]
        context, is_inherited = job.context, results.get("image_source") == MEASURED_FOLDER
        is_measured = is_inherited or "statistics_targets" in job.inputs
        settings = shareable_settings(options.given("json"))
        warnings = [*filter(None, [verdict and verdict.slowdown]), *collected_warnings()]
        summary = {
            "format_version": FORMAT_VERSION,
            "task": options.task.name,
            "model": model.name,
            "output": model.kind.name,
            **results,
            "warnings": list(map(shareable_text, warnings)),
            "targets": "measured" if is_measured else "running",
            "steps": job.steps,
            "seconds": round(job.seconds, 1),
            "seed": options.seed,
            "world_size": context.group.size,
            "device": context.world.device.type,
            "processor": processor_name(context.world.device),
            "precision": context.precision.name,
            "versions": {
                "deepinv": __version__,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            },
        }
        if is_measured:
            lines = {**lines, "targets": "measured on images, so this run is not data-free"}
        lines = {"output": model.kind.name} | {k: shareable_text(v) for k, v in lines.items()}
        summary |= {k: shareable_text(v) for k, v in summary.items() if isinstance(v, str)}
        summary, lines, verdict = broadcast_object(
            (summary, lines, verdict), context.world.host_group
        )
        gaps = gaps or ({"synthetic": job.gaps} if job.gaps else {})
        text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        gallery = shared(job.gallery, options.share_real_images)
        hides_images = bool(job.gallery) and gallery is None
        return cls(summary, dict(lines), job.rows, gallery, gaps, text, verdict, hides_images)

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
            width, _, last = (max(map(len, one)) for one in zip(*verdict.table, strict=True))
            lines += [
                f"  {a:<{width}}  {b:>12}  {c:>{last}}"
                for a, b, c in [("", "before", "after"), *verdict.table]
            ]
        lines += [f"  {name:<11}{text}" for name, text in {**self.lines, **(more or {})}.items()]
        return "\n".join(lines)

    def json(self) -> str:
        return json.dumps(self.summary, indent=2) + "\n"
