import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_parity.core.errors import RunFailure
from lora_parity.core.threads import side_by_side
from lora_parity.runner.neighbours import Neighbours
from lora_parity.runner.scheduler import Host, ResourceRequest, Scheduler
from lora_parity.spec.variants import Variant


@pytest.mark.parametrize(
    ("running", "needed", "room"),
    [
        ([], ResourceRequest(memory=99), True),
        ([], ResourceRequest(gpus=3), False),
        ([ResourceRequest(gpus=1)], ResourceRequest(gpus=1), True),
        ([ResourceRequest(gpus=1)], ResourceRequest(gpus=2), False),
        ([ResourceRequest(memory=6)], ResourceRequest(memory=5), False),
        ([ResourceRequest(), ResourceRequest(), ResourceRequest()], ResourceRequest(), False),
        ([ResourceRequest(alone=True)], ResourceRequest(), False),
        ([ResourceRequest()], ResourceRequest(alone=True), False),
    ],
)
def test_room_goes_by_gpus_cores_and_memory(running, needed, room):
    assert Host("one", engines=3, gpus=2, memory=10, running=running).has_room(needed) is room


def test_a_place_with_the_torch_layer_comes_first_while_it_has_room():
    scheduler = Scheduler()
    scheduler.hosts = [Host("bare", 1, 0, 0), Host("stocked", 1, 0, 0, {"2.5"})]
    with (
        scheduler.admitted(ResourceRequest(torch="2.5")) as first,
        scheduler.admitted(ResourceRequest(torch="2.5")) as second,
    ):
        assert (first.name, second.name) == ("stocked", "bare")
    for host in scheduler.hosts:
        scheduler.drop(host)
    with pytest.raises(RunFailure, match="no node"), scheduler.admitted(ResourceRequest()):
        pass


def test_no_more_run_at_once_than_jobs_and_that_many_do():
    scheduler, together, counts = Scheduler(jobs=2), threading.Barrier(2, timeout=30), []
    scheduler.hosts = [Host("one", 8, 0, 0)]

    def work(number):
        with scheduler.admitted(needed := ResourceRequest()) as host:
            together.wait()
            counts.append(len(host.running))
            together.wait()
        return number, needed.crowded

    assert side_by_side(work, range(6), 6) == [(number, True) for number in range(6)]
    assert counts == [2] * 6


def test_an_error_in_one_thread_is_raised_without_waiting_for_the_others():
    never = threading.Event()
    with pytest.raises(ZeroDivisionError):
        side_by_side(lambda number: 1 / number and never.wait(), [1, 0, 2], 2)
    never.set()


@given(st.lists(st.tuples(st.dictionaries(st.sampled_from("abc"), st.sampled_from("12")), st.booleans()), max_size=12))
def test_the_neighbour_is_the_latest_resolved_one_that_differs_in_one_version(entries):
    side, neighbours, earlier = SimpleNamespace(entry=SimpleNamespace(engine=["hf"])), Neighbours(), []
    for number, (pins, resolves) in enumerate(entries):
        variant = Variant(side, "hf", {}).pinning(pins)
        depth = neighbours.add(variant)
        near = [e for e in earlier if e[0].keys() == pins.keys() and len(e[0].items() - pins.items()) <= 1]
        assert neighbours.lock_near(variant) == next((lock for _, lock, _ in reversed(near) if lock), None)
        assert all(depth > other for *_, other in near)
        if resolves:
            neighbours.resolved(variant, f"lock {number}")
        earlier.append((pins, resolves and f"lock {number}", depth))
