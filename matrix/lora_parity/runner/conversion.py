"""Converts a subject's files for an engine that reads only a format of its own. Each is converted once."""

import dataclasses
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lora_parity.core.cache import digest
from lora_parity.core.engines import function_name
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.resources import CONVERTER, harness_digest
from lora_parity.envs.lock import Lock
from lora_parity.models.fetch import Source
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.programs import launch, run_to_end
from lora_parity.spec.schema import UNQUANTISED_TYPES
from lora_parity_harness.protocol import REFUSAL_FILE, Conversion

#: A conversion shows no progress, so the spec's `timeout` doesn't fit it.
MOST_SECONDS = 3600


def converted_files(plan: Plan, run: Run, lock: Lock, log: Path, listener: Listener) -> dict[str, str]:
    """Returns, for the folder of the run's model and of each adapter, the path of its converted copy.

    The environment must have been built. Raises RunFailure if the engine's converter fails.
    """
    if run.variant.engine_row.convert is None or not run.loads_weights:
        return {}
    conversions = Conversions(plan, run, lock, log, listener)
    copies = {str(run.model.folder()): str(conversions.model())}
    for name, adapter in run.adapters.items():
        copies[str(adapter.folder())] = str(conversions.adapter(name))
    return copies


@dataclass(frozen=True)
class Conversions:
    """Converts one run's files in its environment. An export of the user's takes the place of a converted copy."""

    plan: Plan
    run: Run
    lock: Lock
    log: Path
    listener: Listener

    def model(self) -> Path:
        """Returns the converted model, quantised if the run asks for that."""
        run = self.run
        quantize = run.variant.engine_row.quantize
        asked = run.settings.get("quantization") or run.subject.quantization or "none"
        if export := run.subject.exports.get(None):
            path = export.folder()
            source_key = export.key
            # A file that is quantised already is used as it is, and planning has refused any other type for it.
            if asked == export.labels.get("type"):
                return path
        else:
            dtype = UNQUANTISED_TYPES.get(asked) or run.dtype
            path = self._converted(run.model, Conversion("model", "", "", "", {}, dtype, False))
            source_key = path.name
        if quantize is None or asked in UNQUANTISED_TYPES or (path / REFUSAL_FILE).is_file():
            return path
        conversion = Conversion("model", str(path), str(path), "", {"quantization": asked}, run.dtype, False)
        key = [self.lock.digest, source_key, asked]
        quantised = self._made(quantize, lambda: conversion, key, f"the model {run.model.name} could not be quantised")
        # A base model that only stands beside the user's merged file need not have that file's type.
        may_stay = run.subject.substitutes and "quantization" not in run.settings
        return path if may_stay and (quantised / REFUSAL_FILE).is_file() else quantised

    def adapter(self, name: str) -> Path:
        if export := self.run.subject.exports.get(name):
            return export.folder()
        return self._converted(self.run.adapters[name], Conversion("adapter", "", "", "", {}, "float32", False))

    def _converted(self, source: Source, template: Conversion) -> Path:
        run = self.run
        engine = run.variant.engine_row
        assert engine.convert
        # Where quantising is a step of its own, the copy before it serves all settings, and all releases of the server.
        settings = {} if engine.quantize else run.settings
        trusts_code = self.plan.spec.file.trust_remote_code
        asked = dataclasses.replace(template, settings=settings, trust_remote_code=trusts_code)

        def conversion() -> Conversion:
            return dataclasses.replace(asked, source=str(source.folder()), model=str(run.model.folder()))

        key = [self.lock.converter_digest, dataclasses.asdict(asked), run.env, source.key, run.model.key]
        return self._made(engine.convert, conversion, key, f"the {asked.kind} {source.name} could not be converted")

    def _made(
        self, function: Callable[[Conversion], None], conversion: Callable[[], Conversion], key: object, failure: str
    ) -> Path:
        """Returns the folder that a function of the harness writes. The cache keeps it by `key` and by that code."""
        plan = self.plan

        def write(target: Path) -> None:
            title = failure.replace("could not be", "is being")
            with self.listener.step(f"{self.run.label}: {title}"), plan.cache.scratch() as scratch:
                output = scratch / "converted"
                output.mkdir()
                asked = dataclasses.replace(conversion(), target=str(output))
                arguments = [function_name(function), json.dumps(dataclasses.asdict(asked))]
                readable = [Path(path) for path in dict.fromkeys([asked.source, asked.model])]
                program = launch(
                    plan,
                    self.lock,
                    CONVERTER,
                    arguments,
                    log=self.log,
                    folder=scratch,
                    readable=readable,
                    env=self.run.env,
                )
                if problem := run_to_end(plan, self.lock, program, MOST_SECONDS):
                    raise RunFailure("not_run", f"{failure}: {problem}")
                shutil.move(output, target)

        code = [function_name(function), harness_digest(CONVERTER, function.__module__)]
        return plan.cache.made("converted", digest(code, key), write)
