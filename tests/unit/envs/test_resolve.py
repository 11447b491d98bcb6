"""Resolves locks with the real uv against the test index, whose releases and dates are in support/index.py."""

import sys

import pytest

from lora_parity.core.errors import JobError, RunFailure
from lora_parity.core.events import LogListener
from lora_parity.envs.index import Index
from lora_parity.envs.lock import Target
from lora_parity.envs.pythons import python_choices
from lora_parity.envs.quirks import quirks
from lora_parity.envs.releases import Release
from lora_parity.envs.resolve import LockRequest, Resolver
from lora_parity.envs.uv import UvError
from lora_parity.runner.locking import LINUX
from lora_parity_harness.cpu.shims import SHIMS

TARGET = Target("{}.{}".format(*sys.version_info), None)


@pytest.fixture
def resolve(cache):
    def lock(engines="hf", *, force=(), device="cpu", weights=True, neighbour=None, refresh=False, **pins):
        resolver = Resolver(cache, Index(cache, refresh=refresh), LogListener(), refresh=refresh)
        return resolver.lock(
            LockRequest(tuple(engines.split()), pins, force, device, weights), [TARGET], "test", neighbour
        )

    return lock


def test_open_packages_date_from_the_newest_pin_and_peft_from_transformers(resolve):
    pins = resolve(torch="2.5.0", transformers="4.40.0").pins
    assert (pins["hub"], pins["numpy"], pins["peft"]) == ("1.0", "1.26.0", "0.4.0")


def test_only_the_package_in_the_way_loses_its_date_limit(resolve):
    pins = resolve(transformers="4.40.0", torch="2.1.0", peft="0.7.0").pins
    assert pins["hub"] == "2.0"
    # There was no torch yet when this transformers came out.
    pins = resolve(transformers="4.40.0").pins
    assert (pins["torch"], pins["hub"]) == ("2.5.0", "1.0")


def test_locks_of_different_dates_share_their_torch_layer(resolve):
    early, late = resolve(torch="2.5.0", transformers="4.40.0"), resolve("vllm", vllm="1.1.0")
    assert early.layers()[0] == late.layers()[0]
    assert late.layers()[0].pins == {"torch": "2.5.0", "nvidia-cuda-runtime": "12.1.0"}
    assert [layer.name for layer in late.layers()] == ["torch", "engine", "rest"]
    assert late.cuda == "12.1"


def test_quirks_follow_the_version_and_the_device(resolve):
    assert resolve(torch="2.1.0", transformers="5.0.0").pins["numpy"] == "1.26.0"
    assert resolve(torch="2.5.0", transformers="5.0.0").pins["numpy"] == "2.0.0"
    assert "flashinfer-python" not in resolve("vllm", vllm="1.0.0").pins
    assert "flashinfer-python" in resolve("vllm", vllm="1.0.0", device="cuda").pins


def test_a_neighbour_keeps_open_packages_still(resolve):
    older = resolve(torch="2.5.0", transformers="5.0.0")
    assert resolve(torch="2.5.0", transformers="5.0.1", neighbour=older).pins["hub"] == older.pins["hub"] == "1.0"
    assert resolve(torch="2.5.0", transformers="5.0.1", refresh=True).pins["hub"] == "1.5"


def test_a_neighbours_torch_is_dropped_when_it_is_too_old(resolve):
    older = resolve(torch="2.1.0", transformers="5.0.0")
    assert resolve(transformers="5.1.0", neighbour=older).pins["torch"] == "2.5.0"


@pytest.mark.parametrize(
    ("engines", "pins", "reason"),
    [
        ("vllm", {"vllm": "1.0.0", "torch": "2.1.0"}, "depends on torch==2.5.0 and you require torch==2.1.0"),
        ("sglang vllm", {"vllm": "1.0.0", "sglang": "1.0.0"}, "on transformers==5.0.1"),
        ("hf", {"transformers": "5.1.0", "torch": "2.1.0"}, "depends on torch>=2.5"),
        ("hf", {"peft": "0.4.5"}, "peft has no release 0.4.5. Nearest: 0.4.0 and 0.5.0."),
    ],
)
def test_a_conflict_is_unresolvable_with_a_one_line_reason(resolve, engines, pins, reason):
    with pytest.raises(RunFailure) as raised:
        resolve(engines, **pins)
    assert raised.value.status == "unresolvable"
    assert reason in raised.value.reason
    assert "\n" not in raised.value.reason


def test_force_overrides_an_engines_own_pin(resolve):
    assert resolve("vllm", vllm="1.0.0", transformers="5.1.0", force=("transformers",)).pins["transformers"] == "5.1.0"


def test_tokenizer_checks_need_no_torch(resolve):
    assert not {"torch", "peft"} & resolve(transformers="5.0.0", torch="2.5.0", weights=False).pins.keys()


def test_a_kept_lock_needs_no_index(resolve, index_server):
    first = resolve(transformers="5.0.0")
    index_server.asked.clear()
    assert resolve(transformers="5.0.0") == first
    assert index_server.asked == []


def test_an_index_that_fails_is_asked_again_unless_it_refuses(cache, index_server):
    index_server.errors += [503, 429]
    assert Index(cache).releases("peft")
    index_server.errors.append(403)
    with pytest.raises(JobError, match="HTTP 403"):
        Index(cache).releases("torch")


def test_a_failed_build_is_told_by_its_exception():
    said = 'error: Failed to build `a==1`\n  Traceback:\n    File "/home/me/setup.py"\n  ImportError: no torch\n'
    assert str(UvError(said)) == "Failed to build `a==1`: ImportError: no torch"
    said = "error: Failed to build `a==1`\n    running build\n    error: can't find Rust compiler\n\n    Update pip.\n"
    assert str(UvError(said)) == "Failed to build `a==1`: error: can't find Rust compiler"


def test_an_open_python_is_one_with_wheels_that_suits_the_most_runs():
    class Releases:
        def release(self, name, version):
            return {
                "old": Release("1", None, False, "", {"cp310-cp310": 1, "cp311-cp311": 1}),
                "new": Release("1", None, False, ">=3.11", {"cp38-abi3": 1}),
            }[name]

    choices = python_choices(Releases(), ["3.12", "3.10", "3.11"], [{"old": "1"}, {"new": "1"}, {}])
    assert choices == [["3.11", "3.10"], ["3.11", "3.12"], ["3.11", "3.12", "3.10"]]


@pytest.mark.parametrize(
    ("also", "offered", "chosen"),
    [
        ("helper", "3.13 3.11", "3.13"),
        ("compiled", "3.13 3.12 3.11", "3.11"),
        ("compiled", "3.13 3.12", "3.13"),
        ("compiled", "3.13", "3.13"),
    ],
)
def test_a_dependency_is_built_from_source_only_if_no_python_has_its_wheel(cache, also, offered, chosen):
    request = LockRequest(("hf",), {"transformers": "5.0.0"}, (), "cpu", True, also=(also,))
    targets = [Target(python, LINUX) for python in offered.split()]
    lock = Resolver(cache, Index(cache), LogListener()).lock(request, targets, "test")
    assert (lock.target.python, also in lock.pins) == (chosen, True)


def test_the_quirks_name_exactly_the_shims_that_the_harness_has():
    named = set()
    for rule in (*quirks().rules, *quirks().interpreted, *quirks().on_gpu):
        named.update(rule.shims)
    assert named == set(SHIMS)
