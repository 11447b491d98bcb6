"""Looks for the smallest change with which a server answers as the trainer did, and proves it by starting that."""

import dataclasses
import shlex
from pathlib import Path

from lora_parity.core.errors import ParityError
from lora_parity.core.events import Listener
from lora_parity.models.serving.prediction import OPTION, as_need
from lora_parity.reports import verdict
from lora_parity.reports.both_bases import faults_behind, is_trained_quantised
from lora_parity.reports.commands import shell_text
from lora_parity.reports.statement import with_full_stop
from lora_parity.results.cells import WITHOUT_ENGINE, Cell
from lora_parity.results.findings import Diagnosis
from lora_parity.results.server_causes import SERVER_CAUSES
from lora_parity.results.shapes import RemedyKeys
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.quantised import can_dequantise, quantised_to, trained_format
from lora_parity.spec.load import LoadedEntry, Spec
from lora_parity.spec.serving.command import Flag, ServerCommand
from lora_parity.spec.serving.deployment import Deployment
from lora_parity.workflows.fix import fix
from lora_parity.workflows.predictions import beyond_plain, prediction_for
from lora_parity.workflows.run import measure_matrix

#: The most times that the server is started again. One cause can hide another.
MOST_TRIALS = 4
#: If this check agrees, the cause does no harm to these cases, and so is no part of the smallest change.
SHOWN_BY = {
    "template_unused": "tokens",
    "template_options": "tokens",
    "other_base_model": "base",
    "base_model_asked": "adapter",
    "lora_off": "adapter",
    "rank_limit": "adapter",
    "modules_left_out": "adapter",
    "tower_ignored": "adapter",
    "stop_token_unknown": "greedy",
}


class RemedySearch:
    """The search for one run of `check`, whose spec has one adapter. New files go into a subfolder of `out`."""

    def __init__(self, spec: Spec, plan: Plan, run: Run, out: Path, listener: Listener) -> None:
        self._spec = spec
        self._plan = plan
        self._run = run
        self._out = out
        self._listener = listener
        (self._adapter,) = spec.subject.adapters
        #: Every cause that was met on the way, by its code.
        self._causes: dict[str, Diagnosis] = {}

    def find(self, cell: Cell) -> RemedyKeys:
        """Returns the remedy for the run's cell, which doesn't agree. It is proved only if it was run and agreed."""
        if cell.status in WITHOUT_ENGINE and not verdict.repair_command(cell.cause):
            return RemedyKeys(command=cell.command, proved=False, reason="The server could not be judged here.")
        try:
            if self._run.variant.engine_row.gguf_served_by:
                return self._for_gguf(cell)
            if self._run.deployment:
                return self._for_command(self._run.deployment, cell)
            return self._for_running_server(cell)
        except ParityError as error:
            reason = f"A remedy could not be tried: {with_full_stop(str(error))}"
            return RemedyKeys(command=cell.command, proved=False, reason=reason)

    def _for_gguf(self, cell: Cell) -> RemedyKeys:
        """Has `fix` find the settings, and the GGUF files if it must, with which the run's server agrees."""
        if not any(map(verdict.repair_command, _causes_of(cell).values())) and cell.status == "inconclusive":
            return RemedyKeys(command=cell.command, proved=False, reason="No fault was found to mend.")
        folder = self._out / f"fixed-{cell.id.rpartition('-')[2]}"
        self._listener.note(f"{cell.label}: looking for a remedy, whose files are written into {folder}")
        repair = fix(self._spec.with_matrix([self._run.variant.as_entry()]), folder, listener=self._listener)
        if repair["folder"] is None:
            return RemedyKeys(command=cell.command, proved=False, reason=" ".join(repair["left"]))
        tried = Cell.from_json(repair["cells"][-1])
        remedy = RemedyKeys(command=tried.command, proved=repair["proved"], folder=str(folder))
        remedy["repairs"] = [change["kind"] for change in repair["changes"]]
        if not repair["proved"]:
            advice = [] if verdict.repair_command(tried.cause) else verdict.advice_sentences(tried.cause)
            remedy["reason"] = " ".join([_what_is_left(tried), *advice])
        return remedy

    def _for_running_server(self, cell: Cell) -> RemedyKeys:
        """Tries the adapter's right name, which is all that can be changed without starting the server again."""
        if safe_way := self._proved_way(self._run.variant.as_entry(), cell):
            return RemedyKeys(command=[], proved=True, safe_way=safe_way)
        cause = cell.cause
        name = cause.fields.get("value") if cause and cause.code == "base_model_asked" else None
        if name is None:
            reason = (
                "A running server can't be started with other flags. To have some proved, give --serve its command."
            )
            return RemedyKeys(command=[], proved=False, reason=reason)
        loaded = self._run.variant.as_entry()
        entry = loaded.entry.model_copy(update={"served_as": {self._adapter: name}})
        trial = self._measure(dataclasses.replace(loaded, entry=entry))
        remedy = RemedyKeys(command=[], proved=trial.status == "agree", served_as=name)
        if not remedy["proved"]:
            remedy["reason"] = _what_is_left(trial)
        return remedy

    def _for_command(self, original: Deployment, cell: Cell) -> RemedyKeys:
        prediction = prediction_for(self._plan, self._run, self._adapter)
        deployment = original
        for _ in range(MOST_TRIALS):
            named = _causes_of(cell)
            self._causes = named | self._causes
            harmless = [code for code, check in SHOWN_BY.items() if _agrees(cell, check) and code not in named]
            if trained_format(self._plan) and not _differs_on_its_own(cell, "base"):
                # The trainer's own checkpoint may be a quantised one, which is no remedy that can be proved here.
                harmless.append("other_base_model")
            mended = prediction.mended(deployment, also=named, but=harmless)
            if "stale_cache" in named:
                mended = _without_prefix_cache(mended)
            left = {mismatch.cause.code for mismatch in prediction.mismatches(mended) if mismatch.certain}
            for mismatch in prediction.mismatches(deployment):
                if mismatch.certain and mismatch.cause.code not in left:
                    self._causes.setdefault(mismatch.cause.code, mismatch.cause)

            repairs = _repair_commands(cell)
            flags_may_do = mended != deployment and cell.cause and cell.cause.code in SERVER_CAUSES.keys() - left
            if repairs and not flags_may_do:
                merge = any("--merge" in shlex.split(repair) for repair in repairs)
                return self._with_new_files(original, mended, merge=merge)
            if mended == deployment and self._cant_load_quantised(cell):
                return self._with_new_files(original, mended, merge=False)
            if mended == deployment:
                break
            deployment = mended
            self._listener.note(f"{cell.label}: trying {shell_text(deployment.command.words)}")
            cell = self._measure(self._entry_with(deployment))
            if cell.status == "agree":
                break

        remedy = self._remedy(original, deployment.command, cell)
        if asked := deployment.asked_name(self._adapter):
            remedy["served_as"] = asked
        if safe_way := self._proved_way(self._entry_with(deployment), cell):
            remedy |= {"proved": True, "safe_way": safe_way}
            del remedy["reason"]
        elif deployment == original:
            remedy["reason"] = "No flag and no repair that this tool knows would mend it."
        return remedy

    def _proved_way(self, entry: LoadedEntry, cell: Cell) -> str | None:
        """Returns a way of replacing adapters that was safe in the entry's cell, if that agrees but for other ways."""
        safe_way: str | None = cell.cause.fields.get("safe_way") if cell.cause else None
        if safe_way is None or cell.failed_checks != ["swap"]:
            return None
        # Whether `agree` is earned has not been looked into while a check differed.
        other_checks = [check for check in self._spec.checks if check != "swap"]
        spec = dataclasses.replace(self._spec.with_matrix([entry]), checks=other_checks)
        matrix, _ = measure_matrix(spec, self._plan.cache, self._listener)
        return safe_way if matrix.cells[-1].status == "agree" else None

    def _cant_load_quantised(self, cell: Cell) -> bool:
        """Returns whether the server fails on the trainer's quantised checkpoint, for which a plain one can stand."""
        has_failed = cell.status in ("crashed", "unsupported")
        return has_failed and quantised_to(self._run) is not None and can_dequantise(self._plan)

    def _with_new_files(self, original: Deployment, deployment: Deployment, *, merge: bool) -> RemedyKeys:
        """Has `fix` write new files, and prove them under the deployment's command."""
        folder = self._out / ("merged" if merge else "repaired")
        self._listener.note(f"{self._run.label}: no flag mends it, so new files are written into {folder}")
        spec = self._spec.with_matrix([self._entry_with(deployment)])
        repair = fix(spec, folder, merge=merge, listener=self._listener)
        if repair["folder"] is None:
            return RemedyKeys(command=original.command.words, proved=False, reason=" ".join(repair["left"]))

        cell = Cell.from_json(repair["cells"][-1])
        source = original.command.source
        written = dataclasses.replace(source, arguments=tuple(cell.command[len(source.program) :]))
        command = ServerCommand.parse(written, original.where)
        remedy = self._remedy(original, command, cell)
        remedy["proved"] = repair["proved"]
        if not repair["proved"]:
            remedy["reason"] = f"With the new files, {' '.join(repair['left'])}"
        listed = original.listed.get(self._adapter)
        remedy["served_as"] = (
            command.model_names[0] if merge else command.request_name(listed.name if listed else self._adapter)
        )
        remedy["folder"] = str(folder)
        remedy["repairs"] = [change["kind"] for change in repair["changes"]]
        return remedy

    def _entry_with(self, deployment: Deployment) -> LoadedEntry:
        return self._run.variant.as_entry().deployed(deployment, self._spec.subject)

    def _measure(self, entry: LoadedEntry) -> Cell:
        matrix, _ = measure_matrix(self._spec.with_matrix([entry]), self._plan.cache, self._listener)
        return matrix.cells[-1]

    def _remedy(self, original: Deployment, command: ServerCommand, cell: Cell) -> RemedyKeys:
        """Returns the remedy that is this command, whose cell is given."""
        before = original.command
        kinds = {need["flag"]: need["kind"] for need in cell.needs}
        new_flags = [
            flag
            for flag in beyond_plain(command)
            if flag.values != before.values(flag.name) or not before.has(flag.name)
        ]
        remedy = RemedyKeys(
            command=command.words,
            proved=cell.status == "agree",
            added=[as_need(flag, kinds.get(flag.spelling, OPTION)) for flag in new_flags],
            removed=[flag.spelling for flag in before.flags if not command.has(flag.name)],
            causes=[cause.to_json() for cause in self._causes.values()],
        )
        if not remedy["proved"]:
            remedy["reason"] = _what_is_left(cell)
        return remedy


def _causes_of(cell: Cell) -> dict[str, Diagnosis]:
    """Returns the known causes of the cell's status and of its checks, by their codes."""
    causes = [cell.cause, *(finding.cause for finding in cell.checks.values() if finding.status != "agree")]
    return {
        cause.code: cause for cause in causes if cause and verdict.known_cause(cause) and verdict.stands_alone(cause)
    }


def _without_prefix_cache(deployment: Deployment) -> Deployment:
    command = deployment.command.without("enable-prefix-caching")
    return deployment.with_command(command.with_flag(Flag(command.server.no_cache_switch)))


def _repair_commands(cell: Cell) -> list[str]:
    """Returns the command that mends the cell's cause, and those for the faults that a quantised trainer would hide."""
    causes = [cell.cause, *(finding.cause for finding in faults_behind(cell).values())]
    return [command for cause in causes if (command := verdict.repair_command(cause))]


def _agrees(cell: Cell, check: str) -> bool:
    """Returns whether the check agrees, or differs only since the trainer's model was quantised."""
    finding = cell.checks.get(check)
    return finding is not None and (finding.status == "agree" or is_trained_quantised(finding.cause))


def _differs_on_its_own(cell: Cell, check: str) -> bool:
    return check in cell.failed_checks and not _agrees(cell, check)


def _what_is_left(cell: Cell) -> str:
    return f"With that, {verdict.in_one_sentence([cell])[0]}"
