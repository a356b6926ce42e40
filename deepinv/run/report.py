"""``report.html``: one page that needs no other file, no network and no script."""

import base64
from collections.abc import Mapping
from importlib.resources import files
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL.Image import Image

from deepinv.run.folder import RunFolder
from deepinv.run.pictures import Gallery

_MOST_ROWS = 2000


def _embedded(picture: Image) -> str:
    buffer = BytesIO()
    picture.save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def write_report(
    folder: RunFolder,
    summary: Mapping[str, Any],
    lines: Mapping[str, str],
    gallery: Gallery | None,
    gaps: Mapping[str, Mapping[str, float]],
    more_charts: Mapping[str, Image],
) -> dict[str, Image]:
    """Write the page, and return its charts by name."""
    import jinja2

    from deepinv.run import charts  # Matplotlib takes half a second, which only rank 0 should pay

    pictures = {"curves": charts.curves(folder.read_metrics(_MOST_ROWS)), **more_charts}
    if gaps:
        pictures["layer_gaps"] = charts.layer_gaps(gaps)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["embedded"] = _embedded
    template = (files("deepinv.run") / "report.html.jinja").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        summary=summary,
        lines=lines,
        columns=gallery.columns() if gallery else [],
        pictures=pictures,
        gaps=gaps,
        settings=Path(folder.path, "config.yaml").read_text(encoding="utf-8"),
    )
    (folder.path / "report.html").write_text(page, encoding="utf-8", errors="replace")
    return pictures
