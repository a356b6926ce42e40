"""``summary.json``, and ``report.html``: one page that needs no other file, network or script."""

import base64
import json
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.resources import files
from io import BytesIO
from typing import Any

import torch
from PIL.Image import Image

from deepinv.callbacks.base import Job, Row
from deepinv.data.gallery import Gallery
from deepinv.distributed.collectives import broadcast_object
from deepinv.errors import collected_warnings
from deepinv.options import JobOptions
from deepinv.version import __version__

FORMAT_VERSION = 1

Gaps = Mapping[str, Mapping[str, float]]


def _embedded(picture: Image) -> str:
    buffer = BytesIO()
    picture.save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


@dataclass
class Report:
    """A finished job's ``summary``, the same in words as ``lines``, and what its page shows."""

    summary: dict[str, Any]
    lines: dict[str, str]
    rows: list[Row]
    gallery: Gallery | None
    gaps: Gaps
    settings: str
    more_charts: Mapping[str, Image] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        job: Job,
        options: JobOptions,
        results: Mapping[str, Any],
        lines: Mapping[str, str],
        gaps: Gaps | None = None,
    ) -> "Report":
        """Rank 0's figures, on every rank. ``gaps`` are by default the last ones logged."""
        context, is_measured = job.context, options.statistics.targets is not None
        summary = {
            "format_version": FORMAT_VERSION,
            "task": job.name,
            **results,
            "warnings": collected_warnings(),
            "targets": "measured" if is_measured else "running",
            "steps": job.steps,
            "seconds": round(job.seconds, 1),
            "seed": options.seed,
            "world_size": context.group.size,
            "device": context.world.device.type,
            "precision": context.precision.name,
            "versions": {
                "deepinv": __version__,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            },
        }
        if is_measured:
            lines = {**lines, "targets": "measured on images, so this run is not data-free"}
        summary, lines = broadcast_object((summary, lines), context.world.host_group)
        gaps = gaps or ({"synthetic": job.gaps} if job.gaps else {})
        return cls(summary, dict(lines), job.rows, job.gallery, gaps, job.settings)

    @cached_property
    def charts(self) -> dict[str, Image]:
        from deepinv.reporting import charts  # Matplotlib takes half a second to load

        pictures = {"curves": charts.curves(self.rows), **self.more_charts}
        return pictures | ({"layer_gaps": charts.layer_gaps(self.gaps)} if self.gaps else {})

    def html(self) -> str:
        import jinja2

        environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        environment.filters["embedded"] = _embedded
        template = (files("deepinv.reporting") / "report.html.jinja").read_text(encoding="utf-8")
        return environment.from_string(template).render(
            summary=self.summary,
            lines=self.lines,
            columns=self.gallery.columns() if self.gallery else [],
            pictures=self.charts,
            gaps=self.gaps,
            settings=self.settings,
        )

    def json(self) -> str:
        return json.dumps(self.summary, indent=2) + "\n"
