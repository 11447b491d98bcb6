"""Tells whether the real model can't be run here, so that only a miniature of it can."""

from lora_parity.core.checks import needs_weights
from lora_parity.core.errors import InputError, JobError
from lora_parity.core.text import gigabytes
from lora_parity.envs.runtimes.base import Runtime
from lora_parity.models.fetch import Source
from lora_parity.runner.devices import host_memory, usable_gpu_sizes
from lora_parity.runner.plan import Plan
from lora_parity.runner.subjects.miniature import NeedsMiniature
from lora_parity.spec.variants import Variant

#: In a lenient plan, this is why the runs of such a model can't happen.
ONLY_AS_MINIATURE = "the model can be run here only with --miniature"
_ADVICE = "With --miniature, a small random model of its architecture is run, for which no weights are needed."


class NoWeights(InputError, NeedsMiniature):
    """The model's folder has a config, and no weights."""


class TooLarge(JobError, NeedsMiniature):
    """The model's weights are larger than the memory that they would be loaded into."""


def why_unfit(plan: Plan, reference: Variant, model: Source) -> NeedsMiniature | None:
    """Returns the error that says why the reference can't load the model, if that is sure to fail.

    So only the weights are counted, and a reference with options is let through, since those may put them elsewhere.
    """
    loads_model = reference.engine_row.training_library or reference.engine_row.serving
    if not loads_model or not needs_weights(plan.spec.checks) or reference.under("options."):
        return None
    opening = f"{reference.loaded_entry.subject.model.where}: `{model.name}`"
    if model.local and not model.parameters and model.config().get("model_type"):
        return NoWeights(f"{opening} holds no weights. {_ADVICE}")

    on_cpu = plan.device == "cpu"
    memory = _memory(plan)
    dtype = reference.axes.get("dtype", "float32" if on_cpu else "float16")
    bytes_each = 4 if dtype == "float32" else 2
    needed = model.parameters * bytes_each
    if not memory or needed <= memory or "settings.quantization" in reference.axes:
        return None
    # A quantised checkpoint may take as little as half a byte for a parameter.
    if "quantization_config" in model.config() and model.parameters // 2 <= memory:
        return None
    holder = "this machine has" if on_cpu else "the GPUs have"
    return TooLarge(
        f"{opening} won't fit: its weights take about {gigabytes(needed)} in {dtype}, and "
        f"{holder} {gigabytes(memory)} of memory. {_ADVICE}"
    )


def _memory(plan: Plan) -> int:
    """Returns the bytes of memory of the plan's device, or 0 if they are not known, as for a cluster's CPUs."""
    if plan.device != "cpu":
        return sum(usable_gpu_sizes(plan.runtime.machine))
    if isinstance(plan.runtime, Runtime):
        return host_memory()
    return 0
