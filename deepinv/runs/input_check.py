"""Refuse to go on with an input, or a finished result, that has changed under the same name."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from deepinv.errors import UserError, error_context, setting
from deepinv.execution.state import DictState
from deepinv.files import checksum, write_text
from deepinv.imports import resolve
from deepinv.jobs.record import JobRecord
from deepinv.jobs.stage_list import name_of_stage
from deepinv.runs import fingerprints
from deepinv.runs.checkpoint_files import CheckpointFiles
from deepinv.runs.fingerprints import Fingerprint
from deepinv.runs.migration import released_digest

_RECORD = "checkpoint/finished.json"


def _checksum(path: Path) -> int | None:
    """Of a file, or of the PNG files in a folder."""
    with error_context(f"cannot read {path}"):
        if path.is_dir():
            pictures = path.rglob(f"{'[0-9]' * 7}.png")
            return sum(checksum(one, one.relative_to(path).as_posix()) for one in pictures)
        return checksum(path) if path.exists() else None


class InputCheck:
    """Compares a job's inputs with those that ``folder`` has saved. Every rank makes each call.

    ``scoring`` describes what only scores the result, and may therefore change.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self.scoring = folder, ""
        # By the checkpoint's names for them. Version 0.2 kept exact digests under "inputs".
        self.saved = {"fingerprints": DictState[str](), "inputs": DictState[str]()}

    def compare(self, job: JobRecord) -> None:
        plan = job.plan
        inputs = {setting(argument): list(tensors) for argument, tensors in job.inputs.items()}
        for role, model in job.networks.items():
            if getattr(plan, role).pretrained or getattr(plan, role).weights:
                inputs[role] = model.tensors()  # any other weights are only a random start
        folders = {
            key: fingerprints.of_folder(path, job.context) for key, path in job.folders.items()
        }
        scored = fingerprints.of_folder(plan.eval.data, job.context) if plan.eval.data else None
        if scored and "eval.data" in inputs:  # a control learns from it
            folders["eval.data"] = scored
        with job.context.world.sync_errors():
            metric = plan.eval.metric
            with error_context("eval.metric"):
                code = [fingerprints.of_code(resolve(metric))] if isinstance(metric, str) else []
            self.scoring = json.dumps([scored, plan.eval.given().get("holdout"), metric, *code])
            for key in self.saved["inputs"].keys() & inputs.keys():
                if self.saved["inputs"][key] != released_digest(inputs[key]):
                    raise self._refusal(key, "it has other values")
            self.saved["inputs"].clear()
            found = {key: fingerprints.of_tensors(values) for key, values in inputs.items()}
            for key, more in (folders | _of_code(job, inputs)).items():
                found[key] = found.get(key, {}) | more
            for key, new in found.items():
                old = json.loads(self.saved["fingerprints"].setdefault(key, json.dumps(new)))
                if how := fingerprints.change(old, new):
                    raise self._refusal(key, how)

    def is_scored_as(self, record: dict[str, Any]) -> bool:
        """Whether a finished job's scores stand. Version 0.3 did not note the metric's code."""
        before, now = (json.loads(one) for one in (record.get("scoring", "[]"), self.scoring))
        return before == now[: len(before)]

    def _refusal(self, key: str, how: str) -> UserError:
        return UserError(
            f"what {key} holds has changed since the job in {self._folder} began: {how}. Put it "
            "back, or choose another output_dir"
        )

    def write_record(self, results: Iterable[str], images: int | None) -> None:
        """Note what the job was made from, and the checksums of its ``results``. For rank 0.

        ``images`` is that of all its image files, if it has any.
        """
        sums = {name: _checksum(self._folder / name) for name in results} | {"images": images}
        files = {name: value for name, value in sums.items() if value is not None}
        record = {"fingerprints": self.saved["fingerprints"], "scoring": self.scoring}
        write_text(self._folder / _RECORD, json.dumps(record | {"files": files}))

    def read_record(self) -> dict[str, Any]:
        """That of a finished job, whose results must be as they were. For rank 0."""
        if not (path := self._folder / _RECORD).exists():  # version 0.2 wrote none
            found = CheckpointFiles(path.parent).read()
            state = json.loads(found[0]) if found else {}
            return {name: state[name] for name in state.keys() & self.saved.keys()}
        with error_context(f"cannot read {path}"):
            record = dict(json.loads(path.read_bytes()))
        for name, expected in record.get("files", {}).items():
            if (found_sum := _checksum(self._folder / name)) != expected:
                remedy = "delete summary.json to write it again from the checkpoint"
                raise UserError(
                    f"the job in {self._folder} is finished, but {name} "
                    f"{'is missing' if found_sum is None else 'has changed'}. Put it back, or "
                    f"{'choose another output_dir' if name == 'images' else remedy}"
                )
        return record


def _of_code(job: JobRecord, inputs: dict[str, Any]) -> dict[str, Fingerprint]:
    """What each network does, and the source of each added loss term and stage."""
    found = {}
    for role, model in job.networks.items():
        with error_context(f"{role} fails on two trial images"):
            found[role] = fingerprints.of_network(model, job.context, is_fixed=role in inputs)
    for name, term in (job.plan.synthesis.terms.model_extra or {}).items():
        with error_context(key := f"synthesis.terms.{name}._target_"):
            found[key] = fingerprints.of_code(resolve(term.target))
    for name in map(name_of_stage, job.plan.task.stages):
        if not name.isidentifier():
            found[name] = fingerprints.of_code(resolve(name))
    return found
