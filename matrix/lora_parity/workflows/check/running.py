"""Measures an adapter, by writing a spec for it and running that as `lora-parity run` would."""

from collections.abc import Mapping

from lora_parity.core.cache import Cache
from lora_parity.core.events import Listener
from lora_parity.models.fetch import Sources
from lora_parity.results.folder import check_writable
from lora_parity.results.model import Matrix
from lora_parity.spec.load import load_spec
from lora_parity.workflows.check.adapter import GivenAdapter
from lora_parity.workflows.check.options import CheckOptions
from lora_parity.workflows.check.own_files import write_spec
from lora_parity.workflows.check.spec_writing import built_in_cases, draft_spec
from lora_parity.workflows.check.subject_choice import run_or_fall_back
from lora_parity.workflows.run import run


def measure(options: CheckOptions, adapter: GivenAdapter, sources: Sources, cache: Cache, listener: Listener) -> Matrix:
    """Returns the matrix of the adapter in each engine. The spec and the results are left in the result folder."""
    model = adapter.base_model(options.model)
    check_writable(options.out)
    draft = draft_spec(options, adapter, model, cache, listener)
    cases = None
    if not options.cases:
        cases = built_in_cases(sources.get(model, "tokenizer").folder())

    def write_and_run(spec: Mapping[str, object]) -> Matrix:
        path = write_spec(options.out, spec, cases)
        return run(load_spec(path), options.out, listener=listener)

    return run_or_fall_back(write_and_run, draft, model, listener)
