import pytest

from lora_parity.analysis.causes import next_tokens
from lora_parity.analysis.records.questions import answered
from lora_parity.analysis.records.replay import Replay, Turn
from lora_parity.analysis.records.script import Script
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.verdicts.ladder import climb
from lora_parity_harness.protocol import Record
from support.records import CASES, diagnosed, side

IDS = [1, 2, 3, 4]


def scored(*errors):
    logprobs = [-2.0 - error for error in errors]
    return [{"ids": IDS, "logprobs": logprobs, "top": [[[9, logprob]] for logprob in logprobs]}] * 2


@pytest.mark.parametrize(("errors", "prefixes"), [((0, 0, 0.001), []), ((0.1, 0, 0.5), [[[1, 2, 3], [1], [1, 2]]])])
def test_the_prefixes_that_are_furthest_off_are_asked_for_only_if_any_is(errors, prefixes):
    script = Script([IDS], scores={"adapter_scores": scored(0, 0, 0)})
    replay = Replay(None, script, "a", {}, {}, "cpu", records={"adapter_scores": Record("ok", scored(*errors))})
    asked = []

    def answer(question):
        asked.append([prompt.ids for prompt in question.request.inputs])
        return Record("ok")

    answered(next_tokens.questions(replay, "adapter_scores", "a", Turn.ADAPTER), answer)
    assert asked == prefixes


@pytest.mark.parametrize("check", ["base", "adapter"])
@pytest.mark.parametrize(
    ("top", "named"), [([[9, -2.0]], True), ([[9, -2.5]], False), ([[8, -2.0]], False), ([], False)]
)
def test_prompt_logprobs_are_blamed_only_if_the_next_tokens_agree(check, top, named):
    records = {f"{check}_scores": scored(0, 0, 0.5), f"{check}_next_tokens": [{"ids": IDS[:3], "next": top}]}
    comparison = Comparison(side(**{f"{check}_scores": scored(0, 0, 0)}), side(**records), CASES)
    cause = diagnosed(comparison, climb(comparison, [check]))[check].cause
    assert (cause.kind == "prompt_logprobs") == named
