"""Names what was lost on the way from a trainer's files to llama.cpp's server or Ollama."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.analysis.causes.deployment import answers_stop_in_time, first_other_prompts, running_on, with_texts
from lora_parity.analysis.records.sides import Side, SideRule
from lora_parity.analysis.scores.near_ties import passes_over_likeliest
from lora_parity.core.checks import CHECKS
from lora_parity.core.text import first_difference, without_spaces
from lora_parity.results.findings import NO_VERDICT, Diagnosis, Finding
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.protocol import Item

#: For a cause that the trials have proved, the same as a loss in conversion.
LOST_IN_CONVERSION = {"scaling_ignored": "scaling_lost", "feature_ignored": "feature_lost"}
#: So many tokens of each side are quoted where a text is cut differently.
QUOTED_TOKENS = 4
#: Only these causes are so vague that what the weights show may take their place.
_VAGUE = ("unknown", "adapter_ignored", "adapter_scaled", "other_source", "too_few")


@dataclass(frozen=True)
class GgufRule(SideRule):
    """Holds what the server said that it loaded against what the trainer had. A measurement must bear a cause out."""

    #: The record's facts of the file and the server.
    served: Mapping[str, Any]
    #: The trainer's stop tokens and added tokens, and its settings for generating where a call sets none.
    stop_ids: frozenset[int]
    added_tokens: Mapping[int, str]
    defaults: Mapping[str, Any]
    #: Whether the trainer's tokenizer puts BOS before a text.
    adds_bos: bool
    #: The longest sequence that the model takes. It is None where the tool has chosen the server's context.
    positions: int | None
    #: The texts that the Modelfile puts before each chat.
    added_messages: Sequence[str]

    def loaded(self, side: Side) -> dict[str, Any]:
        return {"gguf": dict(self.served), "precision": side.precision}

    def risks(self) -> list[Diagnosis]:
        risks = []
        if self.positions and self.served["context"] < self.positions:
            risks.append(coded_cause("context_cut", count=self.served["context"]))
        if cause := self._other_defaults(self.defaults):
            risks.append(cause)
        return risks

    def objection(self, side: Side, *, judges_adapter: bool) -> Finding | None:
        cause = self._lost_stop_token()
        if cause is None or "greedy" not in side.records or answers_stop_in_time(side, cause.fields["stops"]):
            return None
        return dataclasses.replace(coded_finding("inconclusive", "unseen_in_cases"), cause=cause)

    def revised_cause(
        self, left: Side, right: Side, check: str, finding: Finding, cause: Diagnosis | None
    ) -> Diagnosis | None:
        if "stress_case" in finding.figures or (cause and cause.code == "follows"):
            return cause
        if finding.status in NO_VERDICT:
            failure = right.first_failure(CHECKS[check].records)
            is_about_context = failure and "context" in failure.reason
            return (self._cut_context(left) if is_about_context else None) or cause
        if finding.status != "differs":
            return cause
        if check == "tokens":
            return self._cut_context(left, with_answers=False) or self._tokens_cause(left, right, cause)
        if cause and cause.code in LOST_IN_CONVERSION and right.applies_adapter:
            return coded_cause(LOST_IN_CONVERSION[cause.code], **cause.fields)
        if check in ("greedy", "generation"):
            return self._answers_cause(left, right, check) or cause
        return cause

    def _cut_context(self, left: Side, *, with_answers: bool = True) -> Diagnosis | None:
        """Returns the context as the cause if one of the trainer's prompts doesn't fit into it."""
        lengths = [len(item["ids"]) for item in left.items("prompt_ids")] if left.has("prompt_ids") else []
        answers = [len(item["ids"]) for item in left.items("greedy")] if left.has("greedy") else [0] * len(lengths)
        totals = [prompt + answer for prompt, answer in zip(lengths, answers, strict=False)]
        if max(totals if with_answers else lengths, default=0) <= self.served["context"]:
            return None
        return coded_cause("context_cut", count=self.served["context"], total=max(totals))

    def _tokens_cause(self, left: Side, right: Side, cause: Diagnosis | None) -> Diagnosis | None:
        """Returns what the first prompt whose ids differ has lost."""
        trained, served = first_other_prompts(left, right)
        if cause and cause.code in ("bos_missing", "bos_doubled"):
            return self._bos_cause(right, trained, served, cause)
        # SentencePiece has no pre-tokenizer, and its tokens don't spell the spaces that a text had.
        if not self.served["byte_level"] and without_spaces(trained["spell"]) == without_spaces(served["spell"]):
            return coded_cause("tokenizer")
        if trained["spell"] != served["spell"]:
            if not cause or cause.code != "template":
                return cause
            is_added = any(text in served["spell"] and text not in trained["spell"] for text in self.added_messages)
            code = "export_messages" if is_added else "export_template"
            return with_texts(coded_cause(code), trained["spell"], served["spell"])

        position = first_difference(trained["ids"], served["ids"])
        if added := self.added_tokens.get(trained["ids"][position]):
            return coded_cause("export_added_tokens", trained=added)
        quoted = slice(position, position + QUOTED_TOKENS)
        return coded_cause(
            "export_pre_tokenizer",
            actual=self.served["pre_tokenizer"] or "default",
            trained=_pieces(left, trained["ids"][quoted]),
            served=_pieces(right, served["ids"][quoted]),
        )

    def _bos_cause(self, right: Side, trained: Item, served: Item, cause: Diagnosis) -> Diagnosis:
        """Returns whether BOS is wrong in the file, in the Modelfile's template, or in the server."""
        token = cause.fields["token"]
        if self.served["adds_bos"] != self.adds_bos:
            return coded_cause("export_bos_added" if self.served["adds_bos"] else "export_bos_lost", token=token)
        is_lost = len(served["ids"]) < len(trained["ids"])
        if right.engine.gguf_served_by == "Modelfile" and (is_lost or served["ids"][:2] == [token, token]):
            return with_texts(coded_cause("export_template"), trained["spell"], served["spell"])
        return coded_cause("template_bos_dropped", token=token) if is_lost else cause

    def _answers_cause(self, left: Side, right: Side, check: str) -> Diagnosis | None:
        """Returns why the server's answers are others although it scores the trainer's alike."""
        lost = self._lost_stop_token()
        if lost and (texts := running_on(left, right, check, lost.fields["stops"])):
            return with_texts(lost, *texts)
        if cut := self._cut_context(left):
            return cut
        for trained, served in zip(left.items(check), right.items(check), strict=True):
            position = first_difference(trained["ids"], served["ids"])
            if trained["ids"] == served["ids"]:
                continue
            if passes_over_likeliest(trained, position) or passes_over_likeliest(served, position):
                return self._other_defaults({"repetition_penalty": self.defaults["repetition_penalty"]})
        return None

    def _lost_stop_token(self) -> Diagnosis | None:
        lost = sorted(self.stop_ids.difference(self.served["stop_ids"]))
        return coded_cause("export_stop_token", stops=lost) if lost else None

    def _other_defaults(self, trained: Mapping[str, Any]) -> Diagnosis | None:
        served = self.served["defaults"]
        names = [name for name, value in trained.items() if served.get(name, value) != value]
        if not names:
            return None
        return coded_cause("export_defaults", trained=_listing(trained, names), served=_listing(served, names))


def _pieces(side: Side, ids: Sequence[int]) -> str:
    """Returns the text of some of a side's prompt ids, with a bar between the tokens."""
    pieces = side.records["prompt_ids"].pieces
    return "|".join(pieces.get(str(token), "") for token in ids)


def _listing(settings: Mapping[str, Any], names: Sequence[str]) -> str:
    return ", ".join(f"{name}={settings[name]:g}" for name in names)


@dataclass(frozen=True)
class MergedGgufRule(SideRule):
    """The server was given no adapter, so a fault in its effect lies in the merged file."""

    #: What a look at the file's weights found.
    problems: Sequence[Diagnosis]

    def risks(self) -> list[Diagnosis]:
        return list(self.problems)

    def objection(self, side: Side, *, judges_adapter: bool) -> Finding | None:
        if not self.problems or not judges_adapter:
            return None
        return dataclasses.replace(coded_finding("inconclusive", "unseen_in_cases"), cause=self.problems[0])

    def revised_cause(
        self, left: Side, right: Side, check: str, finding: Finding, cause: Diagnosis | None
    ) -> Diagnosis | None:
        if check != "adapter" or finding.status in NO_VERDICT or not left.applies_adapter or cause is None:
            return cause
        if self.problems and (cause.code in _VAGUE or finding.status == "inconclusive"):
            return self.problems[0]
        if cause.code == "adapter_ignored":
            return coded_cause("merge_missing")
        if cause.code == "adapter_scaled":
            return coded_cause("merge_scaled", factor=cause.fields["factor"])
        return cause
