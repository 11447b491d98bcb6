"""Lists a command's mismatches, and changes the command until the files show no more of them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from lora_parity.core.errors import InputError
from lora_parity.models.serving import adapter_mismatches, image_mismatches, text_mismatches
from lora_parity.models.serving.mismatch import CommandChange, Mismatch
from lora_parity.models.serving.views import ServerView, TrainerView, Views
from lora_parity.results.shapes import NeedKeys
from lora_parity.spec.serving.command import Flag
from lora_parity.spec.serving.deployment import Deployment

#: They are mended in this order. The trainer's tokenizer brings its template along, so it is tried before that.
_FINDERS: tuple[Callable[[TrainerView, ServerView], Mismatch | None], ...] = (
    adapter_mismatches.other_model,
    adapter_mismatches.base_model_asked,
    adapter_mismatches.lora_turned_off,
    text_mismatches.added_tokens,
    text_mismatches.tokens_past_vocabulary,
    text_mismatches.stop_token,
    text_mismatches.template,
    text_mismatches.template_options,
    image_mismatches.images_off,
    image_mismatches.template_drops_image,
    image_mismatches.processor_unused,
    adapter_mismatches.rank_limit,
    adapter_mismatches.modules_left_out,
    image_mismatches.tower_ignored,
    adapter_mismatches.sampling_default,
)
#: The kind of a need that mends no known cause.
OPTION = "option"


@dataclass(frozen=True)
class Prediction:
    """Holds one adapter's files against any command for one release of an engine. None stands for the newest."""

    views: Views
    trainer: TrainerView
    version: str | None

    def mismatches(self, deployment: Deployment) -> list[Mismatch]:
        """Returns each way in which the command differs from the trainer's set-up."""
        server = self.views.server(deployment, self.version, self.trainer.model)
        candidates = [find(self.trainer, server) for find in _FINDERS]
        return [mismatch for mismatch in candidates if mismatch]

    def mended(self, deployment: Deployment, *, also: Collection[str] = (), but: Collection[str] = ()) -> Deployment:
        """Returns the deployment with each certain mismatch mended that a change to it can mend.

        `also` has the codes of uncertain ones to mend, and `but` those of certain ones to leave.
        """
        settled = set(but)
        while mismatch := self._next_to_mend(deployment, also, settled):
            settled.add(mismatch.cause.code)
            deployment = self._without(mismatch, deployment) or deployment
        return deployment

    def _next_to_mend(self, deployment: Deployment, also: Collection[str], settled: Collection[str]) -> Mismatch | None:
        for mismatch in self.mismatches(deployment):
            code = mismatch.cause.code
            if code not in settled and (mismatch.certain or code in also):
                return mismatch
        return None

    def _without(self, mismatch: Mismatch, deployment: Deployment) -> Deployment | None:
        """Returns the deployment after the first change that ends the mismatch, or None if none does."""
        for change in mismatch.changes:
            changed = self._changed(deployment, change)
            if changed is None:
                continue
            left = [other for other in self.mismatches(changed) if other.cause.code == mismatch.cause.code]
            if mismatch.certain:
                # A template that differs only in the line ends around it is as good as the same.
                left = [other for other in left if other.certain]
            if not left:
                return changed
        return None

    def _changed(self, deployment: Deployment, change: CommandChange) -> Deployment | None:
        """Returns the deployment after a change, or None if its paths can't be found, as in a container."""
        served_as = {self.trainer.name: change.served_as} if change.served_as else {}
        try:
            return deployment.with_command(change.command, served_as)
        except InputError:
            return None

    def needs(self, deployment: Deployment, flags: list[Flag]) -> list[NeedKeys]:
        """Returns some of a command's flags, each with the kind of cause that the command would have without it."""
        present = {mismatch.cause.code for mismatch in self.mismatches(deployment)}
        needs = []
        for flag in flags:
            kind = OPTION
            without_flag = self._changed(deployment, CommandChange(deployment.command.without(flag.name)))
            for mismatch in self.mismatches(without_flag) if without_flag else ():
                # Of several, the template comes last, and is the one that users know best.
                if mismatch.cause.code not in present and mismatch.certain:
                    kind = mismatch.cause.kind
            needs.append(as_need(flag, kind))
        return needs


def as_need(flag: Flag, kind: str) -> NeedKeys:
    return NeedKeys(flag=flag.spelling, value=" ".join(flag.values) or None, kind=kind)
