from lora_parity.analysis.records.questions import Question, answered, in_turn
from lora_parity_harness.protocol import Record
from lora_parity_harness.requests import TokenizeRequest


def asking(name, *turns):
    reasons = []
    for turn in turns:
        record = yield Question(f"{name}{turn}", TokenizeRequest([]), turn)
        reasons.append(record.reason)
    return reasons


def test_questions_are_asked_by_turn_and_each_gets_its_own_answer():
    asked = []

    def answer(question):
        asked.append(question.name)
        return Record("skipped", reason=question.name)

    results = answered(in_turn([asking("a", 2, 3), asking("b"), asking("c", 1, 2, 4)]), answer)
    assert asked == ["c1", "a2", "c2", "a3", "c4"]
    assert results == [["a2", "a3"], [], ["c1", "c2", "c4"]]
