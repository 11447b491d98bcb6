import dataclasses
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from lora_parity.analysis.judge import Judge, Wanted
from lora_parity.analysis.verdict import climb, status_of
from lora_parity.core.checks import CHECKS
from lora_parity.spec.load import load_spec
from lora_parity_harness.protocol import Record
from support.records import output, scores, side
from support.simulated import Model


def test_judging_returns_the_records_that_it_wants_until_it_has_them(project):
    model = Model(effect=2, cases=2, tokens=200)
    judge, asked = Judge(load_spec(project.spec("")), ["float32"]), []

    def settled(ask):
        while isinstance(answer := ask(), Wanted):
            asked.append(answer)
            judge.supplied[answer] = model.run(
                answer.dtype, json.loads(answer.changes or "{}").get("lora_alpha", 16) / 16
            )
        return answer

    left, right = model.run(), model.run("bfloat16", scale=2)
    comparison = settled(lambda: judge.comparison(left, right, "a"))
    assert asked == [Wanted("a", "float32"), Wanted("a", "bfloat16")]
    verdict = settled(lambda: judge.verdict(comparison, climb(comparison, ["base", "adapter"]), "a"))
    assert json.loads(asked[-1].changes) == {"lora_alpha": 32}
    assert verdict.findings["adapter"].cause.fields["factor"] == 2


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
        own = base if drops else reference
        records = {name: damaged(own.records[name], name, fate[name]) for name in GARBAGE}
        judge, checks = Judge(spec, ["float32"]), [name for name in LADDER if name in asked]
        comparison = judge.comparison(
            reference, dataclasses.replace(own, records=own.records | records), "a", calibrate=False
        )
        findings = climb(comparison, checks)
        while isinstance(verdict := judge.verdict(comparison, findings, "a"), Wanted):
            judge.supplied[verdict] = base
        status = verdict.unearned.status if verdict.unearned else status_of(comparison.right, findings)[0]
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
