"""Which runs have their GPU kernels interpreted on the CPU, how much they measure, and how long that takes."""

from collections.abc import Sequence

from lora_parity.core.checks import CHECKS
from lora_parity.core.errors import RunFailure
from lora_parity.core.text import listed
from lora_parity.envs.quirks import Rule, quirks
from lora_parity.models.fetch import Source
from lora_parity.runner.plan import Plan, Run
from lora_parity.spec.cases import varied_texts
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant

#: A model with so many parameters is given only so many cases.
FULL_SIZE, FEW_CASES = 50_000_000, 4
TOO_SLOW = "in Triton's interpreter it takes long; name it in `checks` to have it anyway"
#: For estimates: an engine's start; a pass with an adapter through one layer, and what each unit of width adds to that.
START_SECONDS, LAYER_SECONDS, WIDTH_SECONDS = 40, 0.14, 0.00045
#: About how many passes each of these checks takes, beside those through the cases.
PASSES = {"adapter": 4, "batch": 45, "sampling": 100}


def asks_for_interpreter(variant: Variant) -> bool:
    return variant.kind.serving and variant.axes.get("settings.kernels") == "triton"


def _needs_interpreter(variant: Variant, version: str | None, model: Source) -> str | None:
    """Why the engine's own CPU code can't run it here, if it can't."""
    if not variant.kind.serving:
        return None
    rules = quirks().applying({variant.package: version}, "cpu")
    own = (rule for rule in quirks().interpreted if rule.package == variant.package and _has(model, rule.model_has))
    if any(own) and (variant.side.subject.adapters or any(rule.kernels for rule in rules)):
        return "Its CPU code can't run a mixture-of-experts or hybrid model here."
    return next((rule.reason for rule in rules if rule.skip), None)


def _has(model: Source, keys: Sequence[str]) -> bool:
    return any(model.config().get(key) for key in keys)


def takes_interpreter(variant: Variant, version: str | None, model: Source, *, like_others: bool = False) -> bool:
    """On the CPU. Where the spec leaves the choice open, it does if it must, or to be `like_others` that do."""
    if "settings.kernels" in variant.axes:
        return asks_for_interpreter(variant)
    return like_others or bool(_needs_interpreter(variant, version, model))


def rules_of(variant: Variant, version: str, model: Source, device: str, *, interpreted: bool) -> list[Rule]:
    return [
        rule
        for rule in quirks().applying({variant.package: version}, device, interpreted)
        if (not rule.model_has or _has(model, rule.model_has))
        and (not rule.miniature or model.miniature)
        and (not rule.setting or _has_setting(variant, rule.setting))
    ]


def _has_setting(variant: Variant, setting: str) -> bool:
    """`setting` is a name, or `name=value`."""
    return any(setting in (name, f"{name}={value}") for name, value in variant.under("settings.").items())


def check_kernels(run: Run) -> None:
    """Raises RunFailure if the kernels that it takes can't run it."""
    assert run.lock
    variant = run.variant
    if run.device == "cuda" and asks_for_interpreter(variant):
        raise RunFailure("skipped", "`kernels: triton` runs on the CPU, and the entry asks for a CUDA")
    native = run.device == "cpu" and not run.interpreted
    if native and (reason := _needs_interpreter(variant, run.lock.pins[variant.package], run.model)):
        raise RunFailure("skipped", f"{reason} Without a GPU, it takes `kernels: triton`.")
    for rule in run.rules:
        if rule.skip and "attention" not in run.settings:
            raise RunFailure("skipped", f"this tool can't run it without a GPU. {rule.reason}")
        if rule.dtypes and run.dtype not in rule.dtypes:
            able = f"with `kernels: triton` it runs in {listed(rule.dtypes)}, not {run.dtype}"
            raise RunFailure("skipped", f"{able}. {rule.reason}")


def most_cases(spec: Spec, model: Source) -> int | None:
    """A miniature's faults show on any case. Unless the spec has its own `max_cases`."""
    few_will_do = model.parameters >= FULL_SIZE or model.miniature
    return FEW_CASES if few_will_do and "max_cases" not in spec.file.model_fields_set else None


def left_out(run: Run, spec: Spec, checks: Sequence[str]) -> list[str]:
    return [check for check in checks if run.most_cases and CHECKS[check].many_requests and not spec.file.checks]


def estimated_seconds(plan: Plan, run: Run) -> int:
    """With its environment built. Passes without an adapter hardly count, since they run no LoRA kernel."""
    spec, config = plan.spec, run.model.config()
    checks = set(spec.checks).difference(left_out(run, spec, spec.checks))
    cases, new = len(spec.cases[: run.most_cases]), run.generation["max_new_tokens"]
    scored = cases + 2 * len(varied_texts()[: run.most_cases]) + len(spec.stress.cases) * (not run.most_cases)
    generated = cases * len(checks & {"greedy", "generation"}) + len(spec.task.cases if spec.task else ()) * (
        "task" in checks
    )
    passes = scored * ("adapter" in checks) + generated * new + sum(PASSES.get(check, 0) for check in checks)
    layer: float = LAYER_SECONDS + WIDTH_SECONDS * config.get("hidden_size", 0)
    return START_SECONDS + int(len(run.adapters) * passes * config.get("num_hidden_layers", 1) * layer)
