"""Converts a subject's files for an engine that reads only a format of its own. Each is converted once."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Literal

from lora_parity.core.cache import digest
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.resources import CONVERTER, harness_digest
from lora_parity.envs.lock import Lock
from lora_parity.models.fetch import Source
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.programs import launch, run_to_end
from lora_parity_harness.protocol import Conversion

#: A conversion shows no progress, so the spec's `timeout` doesn't fit it.
MOST_SECONDS = 3600


def converted_files(plan: Plan, run: Run, lock: Lock, log: Path, listener: Listener) -> dict[str, str]:
    """Returns, for the folder of the run's model and of each adapter, the path of its converted copy.

    The environment must have been built. Raises RunFailure if the engine's converter fails.
    """
    engine = run.variant.engine_row
    converter = engine.converter
    if converter is None or not run.loads_weights:
        return {}
    converter_digest = digest(converter, harness_digest(CONVERTER, engine.module))

    def converted_copy(kind: Literal["model", "adapter"], source: Source) -> str:
        def convert_to(target: Path) -> None:
            model = run.model.folder()
            with listener.step(f"{run.label}: converting the {kind} {source.name}"), plan.cache.scratch() as scratch:
                output = scratch / "converted"
                output.mkdir()
                conversion = Conversion(kind, str(source.folder()), str(model), str(output), run.settings)
                arguments = [converter, json.dumps(dataclasses.asdict(conversion))]
                readable = list(dict.fromkeys([source.folder(), model]))
                program = launch(
                    plan, lock, CONVERTER, arguments, log=log, folder=scratch, readable=readable, env=run.env
                )
                if problem := run_to_end(plan, lock, program, MOST_SECONDS):
                    raise RunFailure("not_run", f"the {kind} {source.name} could not be converted: {problem}")
                shutil.move(output, target)

        key = digest(lock.digest, converter_digest, run.settings, run.env, kind, source.key, run.model.key)
        return str(plan.cache.made("converted", key, convert_to))

    copies = {str(run.model.folder()): converted_copy("model", run.model)}
    for adapter in run.adapters.values():
        copies[str(adapter.folder())] = converted_copy("adapter", adapter)
    return copies
