"""Looks for the GGUF files and the settings with which llama.cpp or Ollama answers as the trainer did.

Each try is written and measured. A cause that a setting mends is mended. For any other, the next files are tried: the
user's own come first, then a newly converted adapter, and then a merged model.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

from lora_parity.core.engines import engine_type
from lora_parity.core.errors import InputError, JobError
from lora_parity.core.events import Listener
from lora_parity.models.gguf.trainers_settings import DEFAULTS, STOP_TOKENS, TEMPLATE
from lora_parity.results.cells import Cell
from lora_parity.results.model import Matrix
from lora_parity.runner.gguf_settings import ALL_PARTS, converted_stops, mended_settings, trainers_text
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.quantised import on_this_machine, trained_format
from lora_parity.spec.gguf.deployment import GgufDeployment, GgufServe, GgufSettings
from lora_parity.spec.gguf.entries import deployment_of
from lora_parity.spec.load import LoadedEntry, Spec
from lora_parity.spec.locations import Location
from lora_parity.workflows.fix.gguf_files import GgufFiles, GgufMaker
from lora_parity.workflows.fix.gguf_folder import GgufFolder
from lora_parity.workflows.fix.proof import Proof
from lora_parity.workflows.run import measure_matrix

#: Ollama takes none of these from a GGUF file, so a Modelfile that the tool writes from nothing has them all.
IN_A_NEW_MODELFILE = (TEMPLATE, STOP_TOKENS, DEFAULTS)
#: These causes lie in the model's own file, which a new adapter would not mend.
IN_THE_MODELS_FILE = ("export_bos_lost", "export_bos_added", "export_pre_tokenizer", "export_added_tokens")


def refuse_to_replace_exports(plan: Plan, folder: Path) -> None:
    """Raises InputError if a file that the repair starts from lies in its folder."""
    for run in plan.runs:
        deployment = run.variant.loaded_entry.gguf
        for export in deployment.exports if deployment else ():
            if export.path.resolve().is_relative_to(folder):
                raise InputError(f"--out: {export.path} is an input, and is never changed. Give a new folder.")


class GgufSearch:
    """The search for one adapter. `spec` has the reference that proves it, and `model` the weights to convert."""

    def __init__(
        self, spec: Spec, plan: Plan, name: str, model: Path, folder: GgufFolder, scratch: Path, listener: Listener
    ) -> None:
        self._spec = spec
        self._plan = plan
        self._name = name
        self._folder = folder
        self._listener = listener
        self._runs = [run for run in plan.runs[1:] if run.variant.engine_row.gguf_served_by]
        if failure := self._runs[0].failure:
            raise JobError(f"GGUF files are written in the environment of {self._runs[0].label}: {failure}")
        self._maker = GgufMaker(on_this_machine(plan, listener), self._runs[0], name, model, scratch, listener)
        #: For each kind of server, the first run of it, whose settings are the ones to start from.
        self._first_runs = {str(run.variant.engine_row.gguf_served_by): run for run in reversed(self._runs)}
        self._parts: dict[str, list[str]] = {kind: [] for kind in self._first_runs}
        if "Modelfile" in self._parts and not self._before("Modelfile").words:
            self._parts["Modelfile"] += IN_A_NEW_MODELFILE
        #: The codes of all causes so far, and the tokens at which the server stops without being told.
        self._met: set[str] = set()
        self._known_stops = converted_stops(self._runs[0])

    def _before(self, kind: str) -> GgufDeployment:
        return self._first_runs[kind].variant.loaded_entry.gguf or GgufDeployment()

    def find(self, *, merge: bool) -> Proof:
        """Returns the first try that agrees, or else the last. Raises Unrepairable if no files can be made at all."""
        from lora_parity.models.repair.adapter import Unrepairable

        proof = None
        refusal = None
        for make_files in self._ways(merge=merge):
            try:
                files = make_files()
            except Unrepairable as error:
                refusal = error
                continue
            proof = self._try(files)
            while self._mend_settings(proof.matrix.cells[1:]):
                proof = self._try(files)
            if not proof.matrix.fails or not _files_may_help(proof.matrix):
                break
        if proof is None:
            assert refusal
            raise refusal
        return proof

    def _ways(self, *, merge: bool) -> Iterator[Callable[[], GgufFiles]]:
        """Yields the functions that make each set of files, from the smallest change on."""
        maker = self._maker
        given = self._runs[0].variant.loaded_entry.gguf
        # The user's files are of the original weights, and not of those that a quantised trainer had.
        given = GgufDeployment() if given is None or trained_format(self._plan) else given
        merged = given.merged.get(self._name)
        adapter = given.adapters.get(self._name)
        model = given.model.path if given.model else None
        is_final = "quantization" not in self._runs[0].settings

        def with_new_adapter() -> GgufFiles:
            return maker.with_adapter(model if is_final and self._met.isdisjoint(IN_THE_MODELS_FILE) else None)

        if merged and is_final:
            yield lambda: GgufFiles(merged.path, None)
        if model and adapter and is_final and not merge:
            yield lambda: GgufFiles(model, adapter.path)
        if merge:
            yield maker.merged
        elif merged:
            yield from (maker.merged, with_new_adapter)
        else:
            yield from (with_new_adapter, maker.merged)

    def _mend_settings(self, cells: list[Cell]) -> bool:
        """Notes each cause among the cells that a setting can mend. Returns whether there is a new one."""
        is_new = False
        for cell in cells:
            causes = [cell.cause, *(finding.cause for finding in cell.checks.values())]
            codes = {cause.code for cause in causes if cause} if cell.status != "agree" else set()
            self._met |= codes
            parts = self._parts[str(engine_type(cell.engine).gguf_served_by)]
            if STOP_TOKENS in codes and STOP_TOKENS not in parts:
                self._known_stops = frozenset(cell.loaded["gguf"]["stop_ids"])
            for part in ALL_PARTS:
                if part in codes and part not in parts:
                    parts.append(part)
                    is_new = True
        return is_new

    def _settings(self, kind: str) -> GgufSettings:
        trainer = trainers_text(self._plan, self._plan.runs[0], self._name)
        before = self._before(kind)
        # What the user has chosen for sampling stays, since only the penalty changes a greedy answer.
        with_sampling = not before.words
        run = self._first_runs[kind]
        parts = self._parts[kind]
        return mended_settings(
            self._plan, run, trainer, before.settings, parts, self._known_stops, with_sampling=with_sampling
        )

    def _try(self, files: GgufFiles) -> Proof:
        from lora_parity.models.repair.adapter import RepairChange

        settings = {kind: self._settings(kind) for kind in self._first_runs}
        with self._listener.step(f"writing {self._folder.text}"):
            self._folder.write(files, settings)
        entries = []
        for run in self._runs:
            if run.variant.engine_row.gguf_served_by == "Modelfile":
                served = self._folder.modelfile()
            else:
                served = self._folder.command(files, settings["command"], self._before("command"))
            entries.append(self._entry(run, served))
        matrix, evidence = measure_matrix(self._spec.with_matrix(entries), self._plan.cache, self._listener)

        changes = list(files.changes)
        has_chats = any(not isinstance(case.prompt, str) for case in self._spec.cases)
        for part in ALL_PARTS:
            if any(part in parts for parts in self._parts.values()):
                changes.append(RepairChange(kind=part, untried=part == TEMPLATE and not has_chats))
        return Proof(changes, matrix, evidence)

    def _entry(self, run: Run, served: GgufServe) -> LoadedEntry:
        """Returns the run's entry as if its `serve` named the new files, which are quantised already."""
        loaded = run.variant.as_entry()
        settings = loaded.entry.settings and loaded.entry.settings.model_copy(update={"quantization": []})
        keys: dict[str, object] = {
            "serve": served.serve,
            "settings": settings,
            "plain": False,
            "model": None,
            "adapters": {},
        }
        subject = dataclasses.replace(loaded.subject, adapters=dict(self._spec.subject.adapters), merged={})
        if trained_format(self._plan):
            subject = dataclasses.replace(subject, model=Location("the dequantised model", "--out", self._maker.model))
        loaded = dataclasses.replace(loaded, entry=loaded.entry.model_copy(update=keys), subject=subject)
        return loaded.with_gguf(deployment_of(served, [self._name], "--out"))


def _files_may_help(matrix: Matrix) -> bool:
    """Returns whether other files could mend what is left. They can't where only a setting or the machine fails."""
    for cell in matrix.cells[1:]:
        is_measured = cell.status in ("differs", "unsupported", "crashed", "inconclusive")
        if is_measured and not (cell.cause and cell.cause.code in (*ALL_PARTS, "export_messages")):
            return True
    return False
