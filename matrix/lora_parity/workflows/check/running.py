"""Measures an adapter, by writing a spec for it and running that as `lora-parity run` would."""

import dataclasses
from collections.abc import Mapping

from lora_parity.core.cache import Cache
from lora_parity.core.events import Listener
from lora_parity.models.fetch import Sources
from lora_parity.models.serving.views import Views
from lora_parity.results.folder import check_writable
from lora_parity.results.model import Matrix
from lora_parity.runner import open_executor
from lora_parity.runner.measurer import ReferenceFailed
from lora_parity.runner.planner import make_plan
from lora_parity.spec.load import load_spec
from lora_parity.workflows.check.adapter import GivenAdapter
from lora_parity.workflows.check.deployments import trained_model
from lora_parity.workflows.check.gguf_entries import gguf_engines
from lora_parity.workflows.check.image_choice import choose_images, why_images_failed
from lora_parity.workflows.check.options import CheckOptions
from lora_parity.workflows.check.own_files import refuse_users_files, write_spec
from lora_parity.workflows.check.quantised_base import quantised_base
from lora_parity.workflows.check.remedies import RemedySearch
from lora_parity.workflows.check.spec_writing import built_in_cases, draft_spec, with_images, with_own_torch
from lora_parity.workflows.check.subject_choice import run_or_fall_back
from lora_parity.workflows.result_writing import write_results
from lora_parity.workflows.run import measure_plan

#: Where an engine takes seconds for each token, answers are cut at this length.
FEW_NEW_TOKENS = {"generation": {"max_new_tokens": 8}}


def measure(options: CheckOptions, adapter: GivenAdapter, sources: Sources, cache: Cache, listener: Listener) -> Matrix:
    """Returns the matrix of the adapter in each server. The spec and the results are left in the result folder."""
    command = options.server.command()
    model = trained_model(options, adapter, command, cache, listener)
    quantised = quantised_base(options, adapter, model, command, sources)
    if quantised:
        listener.note(quantised.note)
        model = quantised.model
    check_writable(options.out)
    refuse_users_files(options.out, writes_cases=not options.cases)
    trainer = Views(sources, cache).trainer(adapter.name, model, adapter.location, None)
    images = choose_images(options, sources.get(model, "config"), trainer.tokenizer, listener)
    cases = None if options.cases else built_in_cases(trainer.tokenizer, for_gguf=bool(gguf_engines(options)))
    draft = draft_spec(options, adapter, model, quantised, command, cache, listener)

    def on_text_alone(content: Mapping[str, object], reason: str) -> Matrix:
        listener.note(f"The built-in images can't be used here, so only text is judged: {reason}")
        return write_and_run({**content, "cases": draft["cases"]})

    def on_another_torch(content: Mapping[str, object], reason: str) -> Matrix:
        listener.note(f"The reference fails on your environment's torch, so it gets one of its own: {reason}")
        return write_and_run(content)

    def write_and_run(content: Mapping[str, object]) -> Matrix:
        spec = dataclasses.replace(load_spec(write_spec(options.out, content, cases)), notes=[])
        has_drawn_images = spec.file.cases.images == "drawn"
        on_own_torch = with_own_torch(content)
        try:
            with open_executor(spec.file, cache, listener) as executor:
                plan = make_plan(spec, cache, executor, listener)
                is_slow = any(run.kernels.most_cases for run in plan.runs)
                if is_slow and content["generation"] != FEW_NEW_TOKENS["generation"]:
                    measured = None
                else:
                    measured = measure_plan(plan, executor, listener)
        except ReferenceFailed as error:
            if on_own_torch:
                return on_another_torch(on_own_torch, str(error))
            if not has_drawn_images:
                raise
            return on_text_alone(content, str(error))
        if measured is None:
            listener.note("This engine is slow without a GPU, so answers are cut after 8 tokens.")
            return write_and_run({**content, **FEW_NEW_TOKENS})

        matrix, evidence = measured
        if on_own_torch and matrix.cells[0].status == "crashed":
            return on_another_torch(on_own_torch, matrix.cells[0].reason)
        if has_drawn_images and (reason := why_images_failed(matrix)):
            return on_text_alone(content, reason)
        # The verdict is kept even if the search for a remedy is stopped.
        written = write_results(options.out, matrix, evidence, listener)
        cells = list(matrix.cells)
        for number, (run, cell) in enumerate(zip(plan.runs, matrix.cells, strict=True)):
            if not cell.reference and cell.status != "agree":
                remedy = RemedySearch(spec, plan, run, options.out, listener).find(cell)
                cells[number] = dataclasses.replace(cell, remedy=remedy)
        if cells == matrix.cells:
            return written
        return write_results(options.out, dataclasses.replace(matrix, cells=cells), evidence, listener)

    return run_or_fall_back(write_and_run, with_images(draft, images), model, listener)
