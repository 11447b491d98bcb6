"""Both searches against simulated histories, with an oracle that errs at most once for each point."""

import functools
import itertools
import math
import os
import random

import pytest

from lora_parity.analysis.searches.bisection import ParallelProbes, every_step, first_step
from lora_parity.analysis.searches.delta_debugging import GOOD, Isolator
from lora_parity.analysis.searches.voting import UNSTABLE, MajorityVote, Vote

BROKEN = "broken"
SEEDS = range(int(os.environ.get("SEARCH_SEEDS", "100")))


class Simulated:
    """`truth` gives a point's answer. An error is another answer or a crash, and is flagged as near, or silent."""

    def __init__(self, truth, seed=0, *, errs=0.0, flagged=False):
        self.truth = truth
        self.seed = seed
        self.errs = errs
        self.flagged = flagged
        self.answer = functools.cache(self.answer)

    def answer(self, point, repeat):
        chance = random.Random(f"{self.seed} {sorted(point) if isinstance(point, frozenset) else point}")
        true = self.truth(point)
        if chance.random() < self.errs and chance.randrange(2) == repeat:
            wrong = [0, 1, 2, "odd"]
            if not self.flagged:
                wrong.append(BROKEN)
            return chance.choice([answer for answer in wrong if answer != true]), True
        return true, False

    def obstacle(self, point, repeat):
        return BROKEN if self.answer(point, repeat)[0] == BROKEN else None

    def compare(self, one, other):
        (a, a_wrong), (b, b_wrong) = self.answer(*one), self.answer(*other)
        return Vote(a != b, self.flagged and (a_wrong or b_wrong))


def history(seed):
    """Each release's answer, with up to four boundaries and with runs of broken releases. The ends work and differ."""
    chance = random.Random(seed)
    size = chance.randint(2, 40)
    cuts = chance.sample(range(1, size), min(size - 1, chance.randint(1, 4)))
    answers = [sum(index >= cut for cut in cuts) for index in range(size)]
    for _ in range(chance.randint(0, 3)):
        start = chance.randrange(size)
        for index in range(max(1, start), min(size - 1, start + chance.randint(1, 5))):
            answers[index] = BROKEN
    return answers


def true_steps(answers):
    working = [index for index, answer in enumerate(answers) if answer != BROKEN]
    return [(low, high) for low, high in itertools.pairwise(working) if answers[low] != answers[high]]


def voting_for(answers, seed, **how):
    voting = MajorityVote(Simulated(answers.__getitem__, seed, **how))
    if how.get("errs") and not how.get("flagged"):
        # A silent error at an end can make the ends look equal, which ends a search without any boundary.
        voting.confirm(len(answers) - 1)
        voting.confirm(0)
    return voting


@pytest.mark.parametrize("how", [{}, {"errs": 0.4}, {"errs": 1}, {"errs": 0.5, "flagged": True}])
def test_the_first_step_is_the_true_one_or_the_true_range(how):
    for seed in SEEDS:
        answers = history(seed)
        assert first_step(range(len(answers)), voting_for(answers, seed, **how)) == true_steps(answers)[0], seed


@pytest.mark.parametrize("how", [{}, {"errs": 0.4}, {"errs": 1}, {"errs": 0.5, "flagged": True}])
def test_every_step_that_is_named_is_true_and_none_is_missed_without_silent_errors(how):
    for seed in SEEDS:
        answers = history(seed)
        steps = every_step(range(len(answers)), voting_for(answers, seed, **how))
        assert steps and set(steps) <= set(true_steps(answers)), seed
        assert steps == true_steps(answers) or (how.get("errs") and not how.get("flagged")), seed


def test_an_error_at_an_unconfirmed_end_never_names_a_wrong_step():
    for seed in SEEDS:
        answers = history(seed)
        votings = [MajorityVote(Simulated(answers.__getitem__, seed, errs=0.6)) for _ in range(2)]
        assert first_step(range(len(answers)), votings[0]) in (None, true_steps(answers)[0]), seed
        assert set(every_step(range(len(answers)), votings[1])) <= set(true_steps(answers)), seed


@pytest.mark.parametrize("how", [{}, {"errs": 0.7, "flagged": True}])
@pytest.mark.parametrize("search", [first_step, every_step])
def test_one_boundary_takes_at_most_log2_n_plus_2_probes(search, how):
    for size in (*range(2, 19), 33):
        for cut in range(1, size):
            voting = voting_for([0] * cut + [1] * (size - cut), cut, **how)
            assert search(range(size), voting) in ((cut - 1, cut), [(cut - 1, cut)])
            assert len(voting.repeats) <= math.ceil(math.log2(size)) + 2
            assert min(voting.repeats[cut - 1], voting.repeats[cut]) >= 2


@pytest.mark.parametrize("width", [2, 3, 7])
def test_several_probes_at_once_find_the_same_steps_in_fewer_rounds(width):
    for seed in SEEDS:
        answers = history(seed)
        points, parallel = range(len(answers)), ParallelProbes(width)
        assert first_step(points, voting_for(answers, seed, errs=0.4), parallel) == true_steps(answers)[0], seed
        assert every_step(points, voting_for(answers, seed), parallel) == true_steps(answers), seed
    rounds = []
    assert first_step(range(65), voting_for([0] * 38 + [1] * 27, 0), ParallelProbes(width, rounds.append)) == (37, 38)
    assert len(rounds) <= math.ceil(math.log2(64) / math.log2(width + 1)) and max(map(len, rounds)) == width


def test_a_fault_that_came_and_went_needs_the_exhaustive_search():
    answers = [0, 1, 0, 0, 0, 0, 2]
    assert every_step(range(7), voting_for(answers, 0)) == [(5, 6)]
    assert every_step(range(7), voting_for(answers, 0), exhaustive=True) == [(0, 1), (1, 2), (5, 6)]


def test_a_release_that_never_answers_alike_is_stepped_around():
    class Erratic(Simulated):
        def answer(self, point, repeat):
            return f"odd {repeat}" if point == 1 else point, False

    voting = MajorityVote(Erratic(None))
    assert (first_step(range(3), voting), voting.obstacle(1)) == ((0, 2), UNSTABLE)


class World:
    """Changes, of which some need others, and one or two sets of them that break agreement."""

    def __init__(self, seed):
        chance = random.Random(seed)
        self.changes = [f"p{number:02}" for number in range(chance.randint(2, 14))]
        self.needs = [chance.sample(self.changes, 2) for _ in range(chance.randint(0, 4))]
        self.needs += [pair[::-1] for pair in self.needs[:1]]
        self.faults = [set(chance.sample(self.changes, chance.randint(1, 2))) for _ in range(chance.randint(1, 2))]
        self.likely = chance.sample(self.changes, chance.randint(0, len(self.changes)))
        #: The first of these crashes without the second.
        self.crash = chance.sample(self.changes, 2) if seed % 4 == 0 else None

    def close(self, point):
        while more := {needed for change, needed in self.needs if change in point} - point:
            point |= more
        return point

    def truth(self, point):
        if self.crash and self.crash[0] in point and self.crash[1] not in point:
            return BROKEN
        return int(any(fault <= point for fault in self.faults))


@pytest.mark.parametrize("how", [{}, {"errs": 0.4}, {"errs": 0.5, "flagged": True}])
def test_culprits_are_enough_and_each_is_needed_and_what_is_cleared_agrees(how):
    for seed in SEEDS:
        world = World(seed)
        voting = MajorityVote(Simulated(world.truth, seed, **how))
        voting.confirm(GOOD)
        voting.confirm(frozenset(world.changes))
        isolation = Isolator(world.changes, world.likely, world.close, voting).isolate()
        assert isolation.causes, seed
        for cause in isolation.causes:
            assert world.close(frozenset(cause.culprits)) == cause.point and world.truth(cause.point) == 1, seed
            for culprit, rest in cause.culprits.items():
                assert (rest is None and world.crash) or (culprit not in rest and world.truth(rest) == 0), seed
        assert all(world.truth(rest) == 0 for rest in isolation.agreeing), seed
        if not world.crash:
            closed = {world.close(frozenset(fault)) for fault in world.faults}
            fewest = {point for point in closed if not any(other < point for other in closed)}
            assert {cause.point for cause in isolation.causes} == fewest, seed


def test_one_culprit_among_many_takes_few_probes_and_the_imported_go_first():
    changes = [f"p{number:03}" for number in range(128)]
    for culprit in changes[:32]:
        voting = MajorityVote(Simulated(lambda point, culprit=culprit: int(culprit in point)))
        (cause,) = Isolator(changes, changes[:32], lambda point: point, voting).isolate().causes
        assert list(cause.culprits) == [culprit]
        assert list(voting.repeats)[2] == frozenset(changes[:32]) and len(voting.repeats) <= 2 * 5 + 4
