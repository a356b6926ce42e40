"""The report of a finished job, from its record and the results of its stages."""

import platform
from typing import Any

import torch
import yaml

from deepinv.distributed.collectives import broadcast_object
from deepinv.distributed.machine import processor_name
from deepinv.errors import collected_warnings
from deepinv.images.gallery import shared
from deepinv.jobs.record import JobRecord
from deepinv.jobs.stage import StageResult
from deepinv.privacy import shareable_settings, shareable_text
from deepinv.reporting.report import FORMAT_VERSION, Report
from deepinv.version import __version__


def _summary(record: JobRecord, outcome: StageResult, is_measured: bool) -> dict[str, Any]:
    plan, context, model = record.plan, record.context, record.networks["model"]
    warnings = collected_warnings()
    if outcome.slowdown:
        warnings.insert(0, outcome.slowdown)
    summary = {
        "format_version": FORMAT_VERSION,
        "task": plan.task.name,
        "model": model.name,
        "output": model.kind.name,
        **outcome.summary,
        "warnings": list(map(shareable_text, warnings)),
        "targets": "measured" if is_measured else "running",
        "steps": record.steps,
        "seconds": round(record.seconds, 1),
        "seed": plan.seed,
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
    return {
        key: shareable_text(value) if isinstance(value, str) else value
        for key, value in summary.items()
    }


def report_of(record: JobRecord, outcome: StageResult) -> Report:
    """Rank 0's figures, on every rank, without secrets, absolute paths or real images."""
    plan = record.plan
    is_measured = "statistics_targets" in record.inputs or outcome.had_measured_targets
    lines = {"output": record.networks["model"].kind.name}
    lines |= {heading: shareable_text(text) for heading, text in outcome.lines.items()}
    if is_measured:
        lines["targets"] = "measured on images, so this run is not data-free"
    verdict = outcome.verdict
    if verdict is not None:
        verdict = verdict._replace(
            table=[*verdict.table, *outcome.table], slowdown=outcome.slowdown
        )
    summary, lines, verdict = broadcast_object(
        (_summary(record, outcome, is_measured), lines, verdict), record.context.world.host_group
    )
    gallery = shared(record.gallery, plan.share_real_images)
    settings = shareable_settings(plan.given("json"))
    return Report(
        summary=summary,
        lines=lines,
        rows=record.rows,
        gallery=gallery,
        gaps=outcome.gaps or ({"synthetic": record.gaps} if record.gaps else {}),
        settings=yaml.safe_dump(settings, sort_keys=False, allow_unicode=True),
        verdict=verdict,
        hides_images=bool(record.gallery) and gallery is None,
        more_charts=outcome.charts,
    )
