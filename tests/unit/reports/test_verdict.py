"""What is said of a verdict, at each length."""

from lora_parity.reports import verdict
from lora_parity.results.findings import Diagnosis
from support.matrices import cell

UNKNOWN = Diagnosis("unknown", "the evidence fits no known cause", "bisect the engine")


def test_every_length_gives_the_same_cause_and_advice():
    differing = cell("0.2", 0.5)
    claim = "vllm 0.2 differs at `adapter` for adapter a"
    assert str(verdict.in_full([differing])[0]).endswith(" Diagnosis: it scales the adapter. Try this: merge it.")
    assert str(verdict.in_brief([differing])[0]) == f"{claim}: it scales the adapter. Try this: merge it."
    assert verdict.in_one_sentence([differing]) == [f"{claim}: it scales the adapter."]
    assert verdict.as_answer(differing)[1:] == ["  Why: it scales the adapter.", "  Try this: merge it."]


def test_runs_with_an_unknown_cause_each_keep_their_own_reason():
    cells = [cell("0.2", 0.5, cause=UNKNOWN), cell("0.3", 0.25, cause=UNKNOWN)]
    assert verdict.in_one_sentence(cells) == [
        "vllm 0.2 differs at `adapter` for adapter a: logprobs with the adapter differ by 0.5.",
        "vllm 0.3 differs at `adapter` for adapter a: logprobs with the adapter differ by 0.25.",
    ]


def test_a_reason_that_quotes_a_whole_sentence_ends_with_one_full_stop():
    crashed = cell("0.2", status="crashed", reason="out of memory.")
    assert verdict.as_paragraph(crashed) == "out of memory."
    assert verdict.as_bug_summary(crashed) == "Out of memory."
