"""Names the cause of a difference that lies in how a server is started or asked."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from lora_parity.analysis.causes.evidence import effect_size, runs_on
from lora_parity.analysis.records.sides import Side, SideRule
from lora_parity.analysis.scores.logprobs import Distance
from lora_parity.core.checks import CHECKS
from lora_parity.core.text import first_difference
from lora_parity.results.findings import NO_VERDICT, Diagnosis, Finding
from lora_parity.results.image_causes import IMAGE_CAUSES
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.protocol import Item

#: For each cause that can make a server refuse something, a pattern for what it then says.
REFUSALS = {
    "lora_off": r"(?i)lora",
    "rank_limit": r"(?i)\brank\b|max_lora_rank",
    "added_tokens": r"(?i)vocab|add(ed)? tokens|embed|modules_to_save",
    "modules_left_out": r"(?i)target.modules",
    "template_unused": r"(?i)chat.template",
    "images_off": r"(?i)image|multi-?modal",
    "template_drops_image": r"(?i)placeholder|prompt replacement|image tokens",
    "base_model_asked": r"(?i)does not exist|no adapter named|never been loaded",
}
#: The files show these causes, and the checks may not: no case need have such a token, and none is sampled.
HARD_TO_SEE = ("added_tokens", "stop_token_unknown", "sampling_default", "processor_unused")
#: A processor's settings can be what lies behind each of these causes.
OF_THE_PROCESSOR = ("image_resized", "image_resampled", "image_features", "image_ignored")
#: Each of these can be why an image is dropped.
DROPPING_IMAGES = ("images_off", "template_drops_image")
#: These matter only for some prompts, so they are a risk even where the cases agree.
RISKY = ("template_unused", "template_options", "other_base_model", *HARD_TO_SEE)
#: Scores count as the base model's if they are nearer to those than this share of the adapter's effect.
LIKE_THE_BASE = 0.25
#: So many characters of each side's text are quoted, from so many before the first that differs.
QUOTED = 240
QUOTED_BEFORE = 80
#: So many tokens are quoted of what a server says after the trainer has stopped.
MOST_TOKENS_AFTER = 12


@dataclass(frozen=True)
class DeploymentRule(SideRule):
    """Holds the causes that the files and the command suggest. A measurement must bear one out for it to be named."""

    #: They are given by their codes.
    suspects: Mapping[str, Diagnosis]
    #: The codes of those that are certain.
    certain: frozenset[str]
    #: The codes of those that keep the side from `agree` unless the checks have ruled them out.
    objecting: frozenset[str] = frozenset()

    def risks(self) -> list[Diagnosis]:
        return [cause for code, cause in self.suspects.items() if code in self.certain and code in RISKY]

    def objection(self, side: Side, *, judges_adapter: bool) -> Finding | None:
        for code, cause in self.suspects.items():
            if code in self.objecting and not _is_ruled_out(cause, side):
                return dataclasses.replace(coded_finding("inconclusive", "unseen_in_cases"), cause=cause)
        return None

    def revised_cause(
        self, left: Side, right: Side, check: str, finding: Finding, cause: Diagnosis | None
    ) -> Diagnosis | None:
        if finding.status in NO_VERDICT:
            return self._refusal_cause(right, check) or cause
        if finding.status != "differs" or "stress_case" in finding.figures or (cause and cause.code == "follows"):
            return cause
        if cause and (cause.code in IMAGE_CAUSES or cause.code == "tower_ignored"):
            return self._image_cause(cause)
        if check == "tokens":
            return self._tokens_cause(left, right, cause) or cause
        if check == "base":
            return self.suspects.get("other_base_model", cause)
        if "base_model_asked" in self.suspects and _answers_as_base_model(left, right):
            return self.suspects["base_model_asked"]
        if check == "adapter":
            is_explained = cause and cause.code not in ("unknown", "adapter_ignored")
            is_sure = "modules_left_out" in self.certain or not is_explained
            return self.suspects.get("modules_left_out", cause) if is_sure else cause
        return self._stop_cause(left, right, check) or self._sampling_cause(check, cause) or cause

    def _refusal_cause(self, right: Side, check: str) -> Diagnosis | None:
        failure = right.first_failure(CHECKS[check].records)
        if failure is None or failure.code or failure.lacking:
            return None
        for code, pattern in REFUSALS.items():
            if code in self.suspects and re.search(pattern, failure.reason):
                return self.suspects[code]
        return None

    def _image_cause(self, measured: Diagnosis) -> Diagnosis:
        """Returns the suspect that lies behind what was measured with images, or that itself."""
        if measured.code == "tower_ignored":
            # The measurement tells which modules, and the command which flag.
            suspect = self.suspects.get(measured.code, measured)
            return coded_cause(measured.code, **{**suspect.fields, **measured.fields})
        codes: tuple[str, ...] = ()
        if measured.code in OF_THE_PROCESSOR:
            codes = ("processor_unused",)
        elif measured.code == "image_dropped":
            codes = DROPPING_IMAGES
        return next((self.suspects[code] for code in codes if code in self.suspects), measured)

    def _tokens_cause(self, left: Side, right: Side, cause: Diagnosis | None) -> Diagnosis | None:
        """Returns the suspect that fits the first prompt whose ids differ, with the text that each side made of it."""
        trained, served = first_other_prompts(left, right)
        if trained.get("spell") == served.get("spell") or trained.get("file_ids") is not None:
            return self.suspects.get("added_tokens") if cause and cause.code == "tokenizer" else None
        codes = [code for code in ("template_unused", "template_options") if code in self.suspects]
        certain_codes = [code for code in codes if code in self.certain]
        if not certain_codes and len(codes) != 1:
            return None
        return with_texts(self.suspects[(certain_codes or codes)[0]], trained["spell"], served["spell"])

    def _stop_cause(self, left: Side, right: Side, check: str) -> Diagnosis | None:
        """Returns the stop token as the cause, with both answers, if the server runs on past one."""
        cause = self.suspects.get("stop_token_unknown")
        if cause is None or check not in ("greedy", "generation"):
            return None
        texts = running_on(left, right, check, cause.fields["stops"])
        return with_texts(cause, *texts) if texts else None

    def _sampling_cause(self, check: str, cause: Diagnosis | None) -> Diagnosis | None:
        """Returns the defaults as the cause. Where nothing is sampled, only a penalty changes an answer."""
        suspect = self.suspects.get("sampling_default")
        if suspect is None or (cause and cause.code not in ("unknown", "generation_default", "stop_token")):
            return None
        # The defaults of a running server are not known.
        both_sides = suspect.fields["trained"] + suspect.fields.get("served", "")
        has_penalty = "repetition_penalty" in both_sides
        return suspect if check == "sampling" or has_penalty else None


def running_on(left: Side, right: Side, check: str, stops: Collection[int]) -> tuple[str, str] | None:
    """Returns both sides' answers for the first case in which the server runs on past one of these tokens."""
    for trained, served in zip(left.items(check), right.items(check), strict=True):
        ids = trained["ids"]
        if runs_on(served["ids"], ids) and ids[-1] in stops:
            # Decoding leaves out the very tokens that matter here.
            pieces = right.records[check].pieces | left.records[check].pieces
            stop_text = pieces.get(str(ids[-1]), "")
            answer = trained["text"].removesuffix(stop_text) + stop_text
            rest = "".join(pieces.get(str(token), "") for token in served["ids"][len(ids) :][:MOST_TOKENS_AFTER])
            return answer, answer + rest
    return None


def _is_ruled_out(cause: Diagnosis, side: Side) -> bool:
    """Returns whether answers that agree show the cause to be harmless."""
    return cause.code == "stop_token_unknown" and answers_stop_in_time(side, cause.fields["stops"])


def answers_stop_in_time(side: Side, stops: Collection[int]) -> bool:
    """Returns whether all of the side's answers end by themselves, or one does at one of these tokens."""
    if not side.has("greedy"):
        return False
    answers = [item["ids"] for item in side.items("greedy")]
    ended = [ids for ids in answers if 0 < len(ids) < side.generation["max_new_tokens"]]
    return len(ended) == len(answers) or any(ids[-1] in stops for ids in ended)


def _answers_as_base_model(left: Side, right: Side) -> bool:
    """Returns whether the server's scores with the adapter are the reference's without it."""
    if not (left.measured("adapter") and right.has("adapter_scores")):
        return False
    distance = Distance.of(right.scores("adapter_scores"), left.scores("base_scores"))
    return distance.mean_abs < LIKE_THE_BASE * effect_size(left)


def first_other_prompts(left: Side, right: Side) -> tuple[Item, Item]:
    """Returns both sides' items for the first prompt of which they make other ids. There must be one."""
    pairs = zip(left.items("prompt_ids"), right.items("prompt_ids"), strict=True)
    return next((trained, served) for trained, served in pairs if trained["ids"] != served["ids"])


def with_texts(cause: Diagnosis, trained: str, served: str) -> Diagnosis:
    """Returns the cause with what each side really had, cut to the part where they differ."""
    start = max(0, first_difference(trained, served) - QUOTED_BEFORE)
    quoted = slice(start, start + QUOTED)
    return coded_cause(cause.code, **{**cause.fields, "trained": trained[quoted], "served": served[quoted]})
