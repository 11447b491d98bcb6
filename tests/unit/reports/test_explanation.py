from lora_parity.reports.searches import assumptions
from lora_parity.reports.worst_cases import worst_cases
from lora_parity.results.searches import Change


def test_cases_that_part_at_the_same_place_of_a_template_are_shown_once():
    def record(*gaps):
        return {"items": [{"ids": [1, 2, 3 + at], "logprobs": list(gap)} for at, gap in enumerate(gaps)]}

    left, right = record((0, 0), (0, 0), (0, 0)), record((-5, 0), (-5, 0), (0, -2))
    worst = worst_cases("base", {"tolerance": {"max_abs": 1}}, left, right, ["a", "b", "c"])
    assert [(found.case, found.position, found.sides[1].logprob) for found in worst] == [("a", 1, -5), ("c", 2, -2)]


def test_packages_that_come_and_go_do_not_bury_those_that_moved():
    changes = [
        Change("torch", "1", "2", "cleared"),
        Change("numpy", "1", "1", "assumed"),
        *(Change(f"cuda-{letter}", "1", None, "assumed") for letter in "abcdefg"),
        Change("tokenizers", "1", "2", "assumed"),
        Change("linker", None, "2", "assumed"),
    ]
    assert assumptions(changes) == [
        "In neither list, and held: numpy 1.",
        "In neither list, and moved by the resolver: tokenizers 1 → 2.",
        "In neither list, and only at the good end: cuda-a, cuda-b, cuda-c, cuda-d and 3 more.",
        "In neither list, and only at the bad end: linker.",
    ]
