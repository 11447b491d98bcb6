"""Chooses each run's kernels: the engine's own, or on the CPU its GPU kernels in Triton's interpreter."""

from collections.abc import Sequence

from lora_parity.envs.quirks import Rule, quirks
from lora_parity.runner.kernels.base import Kernels
from lora_parity.runner.kernels.interpreted import InterpretedKernels, most_cases
from lora_parity.runner.subject import Subject
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant

SETTING = "settings.kernels"


class KernelChooser:
    """Chooses the kernels of each run. Where the spec leaves that open, a run takes the interpreter only if it must."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def needs_cpu(self, variant: Variant) -> bool:
        """Whether the kernels that it asks for keep it off any GPU."""
        return _asks_for_interpreter(variant) and "cuda" not in variant.axes

    def may_be_coarse(self, variant: Variant, subject: Subject, device: str) -> bool:
        """Whether its kernels may put it in half precision, as far as is known before it has a lock."""
        return _is_interpreted(variant, subject, device) and "dtype" not in variant.axes

    def without_lock(self, variant: Variant) -> Kernels:
        """Returns the kernels that a run is shown with if it never gets a lock."""
        return Kernels(_native_name(variant))

    def choose(self, variant: Variant, version: str, subject: Subject, device: str) -> Kernels:
        """Returns the kernels for a run whose engine is at that version."""
        if _is_interpreted(variant, subject, device):
            # The reference writes the script for all the others, so it takes every case.
            is_reference = variant.loaded_entry is self._spec.reference
            return InterpretedKernels(
                rules=self._rules(variant, version, subject, device, interpreted=True),
                most_cases=None if is_reference else most_cases(self._spec, subject),
                asked_for=_asks_for_interpreter(variant),
            )
        obstacle = ""
        if _asks_for_interpreter(variant):
            obstacle = "`kernels: triton` runs on the CPU, and the entry asks for a CUDA"
        elif device == "cpu" and _needs_interpreter(variant, subject):
            obstacle = (
                "Its CPU code can't run a mixture-of-experts or hybrid model here. "
                "Without a GPU, it takes `kernels: triton`."
            )
        rules = self._rules(variant, version, subject, device, interpreted=False)
        lend_adapters = device == "cpu" and variant.engine_row.lends_adapters_on_cpu
        return Kernels(_native_name(variant), rules, obstacle=obstacle, lend_adapters=lend_adapters)

    def _rules(self, variant: Variant, version: str, subject: Subject, device: str, *, interpreted: bool) -> list[Rule]:
        """Returns the quirks that apply to this run."""
        rules = []
        candidates = quirks().applying({variant.package: version}, device, interpreted)
        if self._spec.has_images:
            candidates += quirks().applying_to_images({variant.package: version}, device)
        for rule in candidates:
            if rule.model_has and not _config_has(subject, rule.model_has):
                continue
            if rule.subject and rule.subject != subject.kind:
                continue
            if rule.setting and not _has_setting(variant, rule.setting):
                continue
            rules.append(rule)
        return rules


def _native_name(variant: Variant) -> str | None:
    return "native" if variant.engine_row.interpretable else None


def _asks_for_interpreter(variant: Variant) -> bool:
    return variant.engine_row.interpretable and variant.axes.get(SETTING) == InterpretedKernels.name


def _is_interpreted(variant: Variant, subject: Subject, device: str) -> bool:
    if device != "cpu":
        return False
    if SETTING in variant.axes:
        return _asks_for_interpreter(variant)
    return _needs_interpreter(variant, subject)


def _needs_interpreter(variant: Variant, subject: Subject) -> bool:
    """Returns whether the engine's own CPU code can't run this model here."""
    if not variant.engine_row.interpretable:
        return False
    package_rules = [rule for rule in quirks().interpreted if rule.package == variant.package]
    unusual_model = any(_config_has(subject, rule.model_has) for rule in package_rules)
    needs_compiled_kernels = any(rule.kernels for rule in quirks().applying({variant.package: None}, "cpu"))
    return unusual_model and bool(variant.loaded_entry.subject.adapters or needs_compiled_kernels)


def _config_has(subject: Subject, keys: Sequence[str]) -> bool:
    return any(subject.model.config().get(key) for key in keys)


def _has_setting(variant: Variant, setting: str) -> bool:
    """Returns whether the variant has a setting, which is given as a name or as `name=value`."""
    return any(setting in (name, f"{name}={value}") for name, value in variant.under("settings.").items())
