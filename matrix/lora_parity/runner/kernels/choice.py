"""Chooses each run's kernels: the engine's own, or on the CPU its GPU kernels in Triton's interpreter."""

from collections.abc import Iterable, Sequence

from lora_parity.envs.quirks import Rule, quirks
from lora_parity.runner.kernels.base import Kernels
from lora_parity.runner.kernels.interpreted import InterpretedKernels, most_cases
from lora_parity.runner.subject import Subject
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant
from lora_parity.spec.versions import GIT

SETTING = "settings.kernels"


class KernelChooser:
    """Chooses the kernels of each run. Where the spec leaves that open, a run takes the interpreter only if it must.

    `alike` are runs between which only packages may differ. If one of them needs it, all runs of that engine take it.
    """

    def __init__(self, spec: Spec, alike: Iterable[tuple[Variant, Subject]] = ()) -> None:
        self._spec = spec
        self._interpreted_packages = set()
        for variant, subject in alike:
            pin = variant.pins.get(variant.package)
            version = None if pin is None or pin.startswith(GIT) else pin
            if SETTING not in variant.axes and _why_interpreter_is_needed(variant, version, subject):
                self._interpreted_packages.add(variant.package)

    def needs_cpu(self, variant: Variant) -> bool:
        """Whether the kernels that it asks for keep it off any GPU."""
        return _asks_for_interpreter(variant) and "cuda" not in variant.axes

    def may_be_coarse(self, variant: Variant) -> bool:
        """Whether its kernels may put it in half precision, as far as is known before it has a lock."""
        if variant.package in self._interpreted_packages:
            return True
        return _asks_for_interpreter(variant) and "dtype" not in variant.axes

    def without_lock(self, variant: Variant) -> Kernels:
        """Returns the kernels that a run is shown with if it never gets a lock."""
        return Kernels(_native_name(variant))

    def choose(self, variant: Variant, version: str, subject: Subject, device: str) -> Kernels:
        """Returns the kernels for a run whose engine is at that version."""
        need = _why_interpreter_is_needed(variant, version, subject) if device == "cpu" else None
        if SETTING in variant.axes:
            interpreted = _asks_for_interpreter(variant)
        else:
            interpreted = bool(need) or variant.package in self._interpreted_packages

        if interpreted and device == "cpu":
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
        elif need:
            obstacle = f"{need} Without a GPU, it takes `kernels: triton`."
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


def _why_interpreter_is_needed(variant: Variant, version: str | None, subject: Subject) -> str | None:
    """Returns why the engine's own CPU code can't run it here, if it can't. A version of None is not known yet."""
    if not variant.engine_row.interpretable:
        return None
    cpu_rules = quirks().applying({variant.package: version}, "cpu")
    package_rules = [rule for rule in quirks().interpreted if rule.package == variant.package]
    unusual_model = any(_config_has(subject, rule.model_has) for rule in package_rules)
    needs_compiled_kernels = any(rule.kernels for rule in cpu_rules)
    if unusual_model and (variant.loaded_entry.subject.adapters or needs_compiled_kernels):
        return "Its CPU code can't run a mixture-of-experts or hybrid model here."
    return next((rule.reason for rule in cpu_rules if rule.skip), None)


def _config_has(subject: Subject, keys: Sequence[str]) -> bool:
    return any(subject.model.config().get(key) for key in keys)


def _has_setting(variant: Variant, setting: str) -> bool:
    """Returns whether the variant has a setting, which is given as a name or as `name=value`."""
    return any(setting in (name, f"{name}={value}") for name, value in variant.under("settings.").items())
