"""Refuse to go on with an input that has changed under the same name."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from deepinv.callbacks.base import Callback, Job
from deepinv.errors import UserError, error_context, setting
from deepinv.execution.state import DictState
from deepinv.imports import resolve
from deepinv.runs import fingerprints
from deepinv.runs.config import Config
from deepinv.runs.fingerprints import Fingerprint
from deepinv.runs.unused_settings import is_used


class InputCheck(Callback):
    """Compares the job's inputs with those that an earlier callback restores, and saves them.

    ``inputs`` adds to those of the job. ``scoring`` describes what only scores the result, and
    may therefore change.
    """

    def __init__(self, config: Config, inputs: Mapping[str, Iterable[Tensor]]) -> None:
        self._config, self._inputs = config, inputs
        self.saved, self.scoring = DictState[str](), ""

    def on_setup(self, job: Job) -> None:
        inputs = {setting(k): list(v) for k, v in {**job.inputs, **self._inputs}.items()}
        released = DictState[str]()
        job.callbacks.on_state("fingerprints", self.saved)
        job.callbacks.on_state("inputs", released)
        folders = self._folders(job)
        scored_on = (
            folders.get("eval.data") if "eval.data" in inputs else folders.pop("eval.data", None)
        )
        self.scoring = json.dumps([scored_on, self._config.eval.holdout, self._config.eval.metric])
        with job.context.world.sync_errors():
            for key in released.keys() & inputs.keys():
                if released[key] != fingerprints.released_digest(inputs[key]):
                    raise self._refusal(key, "it has other values")
            released.clear()
            found = {key: fingerprints.of_tensors(values) for key, values in inputs.items()}
            for key, more in (folders | self._networks(job, inputs) | self._terms()).items():
                found[key] = found.get(key, {}) | more
            for key, new in found.items():
                old = json.loads(self.saved.setdefault(key, json.dumps(new)))
                if how := fingerprints.change(old, new):
                    raise self._refusal(key, how)

    def _refusal(self, key: str, how: str) -> UserError:
        return UserError(
            f"what {key} holds has changed since the job in {self._config.output_dir} began: "
            f"{how}. Put it back, or choose another output_dir"
        )

    def _folders(self, job: Job) -> dict[str, Fingerprint]:
        found: dict[str, Fingerprint] = {}
        if job.name == "ntk":  # it reads a few images of its folder, and those are among its inputs
            return found
        for section in ("task", "synthesis", "eval"):
            folder, key = getattr(getattr(self._config, section), "data", None), f"{section}.data"
            if folder is not None and is_used(key, self._config):
                found[key] = fingerprints.of_folder(folder, job.context)
        return found

    def _networks(self, job: Job, inputs: Mapping[str, Any]) -> dict[str, Fingerprint]:
        found = {}
        for role, model in job.networks.items():
            if model is not None:
                with error_context(f"{role} fails on two trial images"):
                    found[role] = fingerprints.of_network(
                        model, job.context, is_fixed=role in inputs
                    )
        return found

    def _terms(self) -> dict[str, Fingerprint]:
        terms, found = self._config.synthesis.model_dump(by_alias=True).get("terms", {}), {}
        for name, term in terms.items() if is_used("synthesis.terms", self._config) else ():
            if "_target_" in term:
                with error_context(key := f"synthesis.terms.{name}._target_"):
                    found[key] = fingerprints.of_code(resolve(term["_target_"]))
        return found
