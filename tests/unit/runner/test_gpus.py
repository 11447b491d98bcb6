"""Which GPUs a run is given, by the word of a planted nvidia-smi."""

import pytest

from lora_parity.core.errors import RunFailure
from lora_parity.core.events import LogListener
from lora_parity.envs.runtimes.base import Gpu, Launch
from lora_parity.envs.runtimes.containers import gpu_requests
from lora_parity.envs.runtimes.processes import _gpu_variables
from lora_parity.runner import gpu_allotment
from lora_parity.runner.gpu_allotment import allotted
from lora_parity_harness.probe import facts
from support.gpus import plant_gpus


@pytest.fixture
def take(cache, tmp_path, monkeypatch):
    plant_gpus(tmp_path, monkeypatch, [9000, 0, 300, 0, 0], names={4: "Another GPU"})
    monkeypatch.setattr(gpu_allotment, "PATIENCE_SECONDS", 0)
    return lambda count: allotted(cache, count, LogListener())


def numbers(given):
    return [gpu.index for gpu in given]


def test_gpus_in_use_are_left_alone_and_two_runs_never_share_one(take):
    with take(2) as first, take(1) as second:
        assert (numbers(first), numbers(second)) == (["1", "2"], ["3"])
    with take(1) as again:
        assert numbers(again) == ["1"]


def test_only_visible_gpus_are_given(take, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-22")
    with take(2) as given:
        assert numbers(given) == ["3", "2"]


def test_a_run_with_too_few_free_gpus_of_one_kind_is_skipped(take):
    with pytest.raises(RunFailure, match="needs 4 free GPUs and finds 3: other programs are using GPU 0"), take(4):
        pass


def test_a_container_gets_its_gpus_by_uuid():
    assert gpu_requests([Gpu("1", "GPU-111")])[0]["DeviceIDs"] == ["GPU-111"]


def test_a_desktops_gpu_is_taken_when_no_idle_one_is_left(take, tmp_path, monkeypatch):
    plant_gpus(tmp_path, monkeypatch, [3000, 0])
    with take(1) as idle, take(1) as desktop:
        assert (idle, desktop) == ([Gpu("1", "GPU-111")], [Gpu("0", "GPU-000", 0.875)])


MIG = """GPU 0: Some GPU (UUID: GPU-000)
  MIG 3g.20gb     Device  0: (UUID: MIG-aaa)
  MIG 1g.5gb+me   Device  1: (UUID: MIG-bbb)
"""


@pytest.mark.parametrize(
    ("visible", "uuid", "name", "mib"), [("0", "MIG-aaa", "3g.20gb", 19_000), ("MIG-bbb", "MIG-bbb", "1g.5gb+me", 4750)]
)
def test_a_mig_slice_has_its_own_name_and_memory(take, tmp_path, monkeypatch, visible, uuid, name, mib):
    plant_gpus(tmp_path, monkeypatch, ["[Insufficient Permissions]"], listing=MIG)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert facts()["gpus"] == [
        {"name": f"Some GPU MIG {name}", "memory_mib": mib, "driver": "580.1", "capability": "8.6"}
    ]
    with take(1) as given:
        assert _gpu_variables(Launch("", [], tmp_path, gpu=True, gpus=given))["CUDA_VISIBLE_DEVICES"] == uuid
