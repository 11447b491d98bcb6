"""What is decided from a machine's facts, for machines other than this one."""

import dataclasses
from types import SimpleNamespace

import pytest

from lora_parity.core.errors import RunFailure
from lora_parity.core.events import LogListener
from lora_parity.envs.lock import Lock, Target
from lora_parity.envs.quirks import quirks
from lora_parity.envs.runtimes import docker
from lora_parity.envs.runtimes.base import Launch, Machine
from lora_parity.envs.runtimes.containers import gpu_requests, mounts
from lora_parity.runner.cpu_kernels import compiled_kernels, head_sizes
from lora_parity.runner.devices import check_runnable, default_dtype, gpus_needed
from lora_parity.runner.disk import TOOLKIT_BYTES, disk_needed
from lora_parity.spec.variants import Variant
from lora_parity_harness.probe import visible_gpus

CPU = Machine("Linux", "x86_64", "2.36", "3.11", "some CPU", ["avx2"], True, [])
GPU = dataclasses.replace(CPU, gpus=[{"name": "some GPU", "memory_mib": 24_000, "driver": "580.1"}])
OLD_DRIVER = dataclasses.replace(CPU, gpus=[{"name": "some GPU", "memory_mib": 24_000, "driver": "550.1"}])
WITHOUT_COMMAND = SimpleNamespace(deployment=None)
PINS = {"torch": "2.13.0", "nvidia-cuda-runtime": "13.0.96", "vllm": "0.31.0"}
LOCK = Lock(Target("3.11", None), PINS, ["torch", "nvidia-cuda-runtime"])


@pytest.mark.parametrize(
    ("machine", "device", "axes", "status", "reason"),
    [
        (CPU, "cpu", {"cuda": "13.0"}, "skipped", "no NVIDIA GPU"),
        (dataclasses.replace(CPU, cpu_features=[]), "cpu", {}, "skipped", "x86-64 with AVX2"),
        (GPU, "cuda", {"settings.tensor_parallel": 2}, "skipped", "needs 2 GPUs of one kind, and 1 can be used"),
        (OLD_DRIVER, "cuda", {}, "skipped", "needs NVIDIA driver 580"),
    ],
)
def test_a_run_that_cannot_happen_here_says_why(machine, device, axes, status, reason):
    with pytest.raises(RunFailure, match=reason) as raised:
        variant = Variant(WITHOUT_COMMAND, "vllm", axes)
        gpus = gpus_needed(variant, "float16", 0, machine, device)
        check_runnable(variant, LOCK, quirks().applying(PINS, device), machine, device, gpus)
    assert raised.value.status == status


def test_vllm_on_the_cpu_is_skipped_without_a_compiler(cache, project):
    runtime = SimpleNamespace(name="venv", machine=dataclasses.replace(CPU, compiler=False), base=str)
    with pytest.raises(RunFailure, match=r"this machine has no g\+\+") as raised:
        compiled_kernels(
            SimpleNamespace(cache=cache, runtime_of=lambda _: runtime),
            LOCK,
            project.folder / "model",
            None,
            LogListener(),
        )
    assert raised.value.status == "skipped"


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ('{"hidden_size": 576, "num_attention_heads": 9}', [64]),
        ('{"text_config": {"head_dim": 256, "global_head_dim": 512, "hidden_size": 8}}', [256, 512]),
        ('{"n_embd": 768}', []),
    ],
)
def test_head_sizes(tmp_path, config, sizes):
    (tmp_path / "config.json").write_text(config)
    assert head_sizes(tmp_path) == sizes


@pytest.mark.parametrize(
    ("engine", "reference", "parameters", "device", "dtype"),
    [
        ("vllm", False, 1e9, "cpu", "float32"),
        ("hf", True, 1e9, "cuda", "float32"),
        ("hf", True, 8e9, "cuda", "float16"),
        ("hf", False, 1e9, "cuda", "float16"),
        ("vllm", True, 1e9, "cuda", "float16"),
    ],
)
def test_default_dtype(engine, reference, parameters, device, dtype):
    assert default_dtype(engine, reference, parameters, GPU, device) == dtype


def test_the_reference_spans_as_many_gpus_as_it_takes():
    four = dataclasses.replace(GPU, gpus=GPU.gpus * 4)
    assert default_dtype("hf", True, 8e9, four, "cuda") == "float32"
    needed = [
        gpus_needed(Variant(WITHOUT_COMMAND, "hf", {}), dtype, 8e9, four, "cuda") for dtype in ("float32", "float16")
    ]
    assert needed == [2, 1]


@pytest.mark.parametrize(("visible", "names"), [(None, ["A", "B"]), ("1", ["B"]), ("GPU-aa", ["A"]), ("", [])])
def test_cuda_visible_devices_hides_gpus(visible, names):
    listing = "0, GPU-aa11, A, 81559, 580.1\n1, GPU-bb22, B, [N/A], 580.1\n"
    assert [gpu["name"] for gpu in visible_gpus(listing, visible)] == names


def test_a_container_asks_for_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1, 2")
    (request,) = gpu_requests()
    assert (request["DeviceIDs"], request["Capabilities"]) == (["1", "2"], [["gpu"]])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert gpu_requests()[0]["Count"] == -1


@pytest.mark.parametrize(
    ("more", "steps"), [({}, "python torch engine"), ({"flashinfer-python": "1"}, "python torch toolkit engine")]
)
def test_flashinfer_gets_nvcc_above_the_torch_layer_that_all_share(monkeypatch, more, steps):
    monkeypatch.setattr(docker, "image_id", lambda _, name: {"cuda:13.0": "toolkit-id"}[name])
    runtime = object.__new__(docker.DockerRuntime)
    vars(runtime).update(_cuda_image="cuda:{cuda}", _bases={"3.11": "base-id"}, _client=None)
    chain, plain = runtime._chain(dataclasses.replace(LOCK, pins=PINS | more)), runtime._chain(LOCK)
    assert ([step.tag.split(":")[1].split("-")[0] for step in chain], chain[1]) == (steps.split(), plain[1])


def test_a_snapshots_links_are_mounted_with_it_read_only(tmp_path):
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "blob").touch()
    (tmp_path / "snapshot/config.json").symlink_to("../blob")
    found = mounts(Launch("module", [], tmp_path / "log", readable=[tmp_path / "snapshot"]))
    expected = {"snapshot": True, "blob": True, "log": False}
    assert {mount["Target"]: mount["ReadOnly"] for mount in found} == {
        str(tmp_path / n): v for n, v in expected.items()
    }


@pytest.mark.parametrize(("glibc", "tag"), [("2.36", "2_36"), ("2.30", "2_28"), ("2.43", "2_40")])
def test_the_platform_is_one_that_uv_knows(glibc, tag):
    assert dataclasses.replace(CPU, glibc=glibc).platform == f"x86_64-manylinux_{tag}"


def test_the_disk_estimate_has_room_for_the_toolkit_of_each_cuda():
    index = SimpleNamespace(prefetch=list, release=lambda *_: SimpleNamespace(wheel_size=lambda _: 1000))
    plan = SimpleNamespace(index=index, runtime=SimpleNamespace(name="docker"))
    plan.runtime_of = lambda _: SimpleNamespace(missing=Lock.layers)
    with_nvcc = dataclasses.replace(LOCK, pins=PINS | {"flashinfer-python": "1"})
    sizes = [disk_needed(plan, [SimpleNamespace(lock=lock)]) for lock in (LOCK, with_nvcc)]
    assert sizes == [12_600, 16_800 + TOOLKIT_BYTES]
