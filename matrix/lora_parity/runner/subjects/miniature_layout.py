"""Works out a miniature's config and the shapes of its tensors, which takes transformers."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.resources import LAYOUT_MAKER
from lora_parity.envs.runtimes import choose_runtime
from lora_parity.envs.runtimes.base import Runtime
from lora_parity.envs.runtimes.ledger import in_use
from lora_parity.models.fetch import Source
from lora_parity.runner.measurer import ReferenceFailed
from lora_parity.runner.plan import Plan
from lora_parity.runner.programs import build_environment, launch, run_to_end
from lora_parity_harness.model_files import stored_config
from lora_parity_harness.shrinking import Needs, changes, shrunk

if TYPE_CHECKING:
    from lora_parity.models.miniature import Layout

#: The cache keeps each layout under this kind, by the key of its miniature.
LAYOUTS = "layouts"


@dataclass(frozen=True)
class LayoutSummary:
    """The part of a layout that can be estimated from the real model's config.json."""

    #: The miniature's config.json.
    config: dict[str, Any]
    architecture: str
    #: Each size that differs from the real model's, with the real value and the miniature's.
    shrunk: dict[str, list[Any]]


@dataclass(frozen=True)
class LayoutFinder:
    """Finds the layout of one miniature: exactly in the reference's environment, or roughly without any."""

    #: The model that the miniature stands for, and the place in the spec that names it.
    real: Source
    where: str
    needs: Needs
    #: The miniature's key in the cache.
    key: str
    #: Returns the plan, which must have the reference's run by the time that `exact` is called.
    current_plan: Callable[[], Plan]
    listener: Listener

    def estimate(self) -> LayoutSummary:
        """Returns as much as config.json alone tells. It builds no environment."""
        stored = stored_config(str(self.real.folder()))
        try:
            config = shrunk(stored, {}, self.needs)
        except ValueError:
            config = stored
        architectures = stored.get("architectures") or [stored.get("model_type")]
        return LayoutSummary(config, str(architectures[0]), dict(changes(stored, {}, config)))

    def best_known(self) -> LayoutSummary:
        """Returns the summary of the exact layout if that is in the cache, and otherwise the estimate."""
        cached = self.current_plan().cache.read(LAYOUTS, self.key)
        if not cached:
            return self.estimate()
        return LayoutSummary(cached["config"], cached["architecture"], cached["shrunk"])

    def exact(self) -> Layout:
        """Returns the whole layout, which is worked out once and then cached. Raises JobError if it can't be."""
        from lora_parity.models.miniature import Layout

        cache = self.current_plan().cache
        try:
            with cache.exclusive(f"{LAYOUTS}-{self.key}"):
                fields = cache.remember(LAYOUTS, self.key, self._work_out)
        except RunFailure as failure:
            message = f"The miniature needs the reference's environment ({failure.status}): {failure}"
            raise ReferenceFailed(message) from failure
        return Layout(**fields)

    def _plan_on_this_machine(self) -> Plan:
        """Returns the plan with a runtime here. With a cluster, the reference's environment is built here too."""
        plan = self.current_plan()
        if isinstance(plan.runtime, Runtime):
            return plan
        file_for_cpu = plan.spec.file.model_copy(update={"device": "cpu"})
        runtime, _device = choose_runtime(file_for_cpu, plan.cache, self.listener)
        return dataclasses.replace(plan, runtime=runtime)

    def _work_out(self) -> dict[str, Any]:
        """Runs the harness's program in the reference's environment, and returns the JSON that it writes."""
        real_folder = self.real.folder()
        plan = self._plan_on_this_machine()
        reference = plan.runs[0]
        lock = reference.lock
        if lock is None:
            assert reference.failure
            raise reference.failure
        log = plan.cache.root / "logs" / f"miniature-{self.key}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        options = dataclasses.asdict(self.needs) | {"trust_remote_code": plan.spec.file.trust_remote_code}

        with in_use(plan.cache, plan.local_runtime, lock), plan.cache.scratch() as folder:
            build_environment(plan, reference, lock, log, self.listener)
            arguments: list[str | Path] = [real_folder, json.dumps(options), folder]
            program = launch(plan, lock, LAYOUT_MAKER, arguments, log=log, folder=folder, readable=[real_folder])
            with self.listener.step("shrinking the model"):
                problem = run_to_end(plan, lock, program, plan.spec.file.timeout)
            if problem:
                raise ReferenceFailed(
                    f"{self.where}: this tool could not make a miniature of the model with "
                    f"transformers {lock.pins.get('transformers')}, which says nothing of the model or of "
                    f"any engine: {problem}\nIts log is {log}"
                )
            return dict(json.loads((folder / "layout.json").read_bytes()))
