import dataclasses
import functools

from hypothesis import given, settings
from hypothesis import strategies as st

from lora_parity.analysis.records.questions import ReferenceRun, answered
from lora_parity.analysis.records.replay import Replay
from lora_parity.analysis.records.script import Script
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.verdicts.judge import ITEM_KEYS, Judge, Reference
from lora_parity.analysis.verdicts.ladder import climb
from lora_parity.analysis.verdicts.status import status_of
from lora_parity.core.checks import CHECKS
from lora_parity.core.engines import ENGINES
from lora_parity.spec.load import load_spec
from lora_parity_harness.protocol import Item, Record
from lora_parity_harness.requests import Prompt
from support.records import CASES, output, scores, side, without_questions
from support.simulated import Model


def judge_of(spec):
    """Its reference has written a script for adapter `a`."""
    script = Script([[1, 2]] * 2, varied=[[3, 4]])
    replay = Replay(spec, script, "a", {}, {}, "cpu", calibrates=True)
    return Judge(spec, Reference(ENGINES["hf"], "float32", True, {"a": replay}))


def test_judging_asks_once_for_each_record_that_it_wants(project):
    model = Model(effect=2, cases=2, tokens=200)
    judge, asked = judge_of(load_spec(project.spec(""))), []
    run = functools.cache(model.run)

    def answer(question):
        asked.append(question)
        request = question.request
        records = run(question.run.dtype, request.changes.get("lora_alpha", 16) / 16).records
        if not request.changes:
            return records[question.name]
        return records["varied_adapter_scores" if request.inputs == [Prompt([3, 4])] else "adapter_scores"]

    left, right = model.run(), model.run("bfloat16", scale=2)
    comparison = answered(judge.comparison(left, right, "a"), answer)
    assert [question.run for question in asked] == 5 * [ReferenceRun("float32")] + 5 * [ReferenceRun("bfloat16")]
    findings = climb(comparison, ["base", "adapter"])
    verdict = answered(judge.verdict(comparison, findings, "a"), answer)
    assert asked[-1].request.changes == {"lora_alpha": 32}
    assert verdict.findings["adapter"].cause.fields["factor"] == 2

    assert without_questions(judge.comparison(left, right, "a")).calibration is comparison.calibration
    assert without_questions(judge.verdict(comparison, findings, "a")) == verdict


def test_the_judge_knows_every_key_of_an_item():
    assert set(ITEM_KEYS) == set(Item.__annotations__)


GARBAGE = {
    "prompt_ids": {"ids": [7, 7]},
    "base_scores": scores(5)[0],
    "adapter_scores": scores(7)[0],
    "greedy": output([8, 9], -3),
    "generation": {"ids": [8, 9], "text": "garbage"},
    "text": {"text": "garbage"},
}
LADDER = ["tokens", "base", "adapter", "greedy", "generation", "text", "batch"]


def damaged(record, name, fate):
    items = [GARBAGE[name]] * 2 if "garbled" in fate else record.items
    if "bare" in fate and name == "greedy":
        items = [{"ids": item["ids"], "text": item["text"]} for item in items]
    return (
        Record("unsupported", reason="no", lacking=True)
        if fate == "lacking"
        else dataclasses.replace(record, items=items)
    )


def test_agree_is_earned_whatever_an_engine_lacks_or_garbles(project):
    spec, seen = load_spec(project.spec("")), set()
    fates = st.sampled_from(["whole", "whole", "lacking", "lacking", "bare", "garbled", "bare and garbled"])

    @settings(max_examples=500)
    @given(
        st.fixed_dictionaries(dict.fromkeys(GARBAGE, fates)), st.sets(st.sampled_from(LADDER), min_size=1), st.data()
    )
    def holds(fate, asked, data):
        # Without the adapter, the model may or may not choose the same tokens.
        ids, drops = data.draw(st.sampled_from([[5, 6], [3, 4]])), data.draw(st.booleans())
        without = {"greedy": [output(ids, -1.1)] * 2, "generation": [{"ids": ids, "text": "a"}] * 2}
        reference, base = side(), side(adapter_scores=scores(), **without)
        cell = base if drops else reference
        records = {name: damaged(cell.records[name], name, fate[name]) for name in GARBAGE}
        checks = [name for name in LADDER if name in asked]
        comparison = Comparison(reference, dataclasses.replace(cell, records=cell.records | records), CASES)
        findings = climb(comparison, checks)
        asking = judge_of(spec).verdict(comparison, findings, "a")
        verdict = answered(asking, lambda question: base.records[question.name])
        status = (verdict.unearned or status_of(comparison.right, findings)).status
        about_adapter = bool(asked & {"adapter", "greedy", "generation"})
        seen.add((status, drops, about_adapter))
        if status == "agree":
            assert not (drops and about_adapter)
            judged = [check for check in checks if findings[check].status == "agree"]
            assert judged and not any("garbled" in fate.get(CHECKS[check].records[-1], "") for check in judged)
        elif set(fate.values()) == {"whole"}:
            assert drops or (ids == [5, 6] and asked.isdisjoint({"adapter", "greedy"}))

    holds()
    assert {("agree", False, True), ("agree", True, False), ("inconclusive", True, True)} <= seen
