"""Replacing an adapter in real engines, and holding a model that is being trained against a real server."""

import functools
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests
import yaml
from safetensors.numpy import load_file, save_file

import awkward
from integration import by_hand
from integration.tool import ON_THE_CPU, ROOT, SPECS
from support import adapters

VLLM, SGLANG = "vllm==0.32.0", "sglang==0.5.20"
MODEL, ADAPTER = SPECS / "embedded/model", SPECS / "embedded/adapter"
LOADING = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
COMMANDS = {
    VLLM: f"vllm serve {MODEL} --served-model-name base --enable-lora --lora-modules a={ADAPTER}",
    SGLANG: f"python3 -m sglang.launch_server --model-path {MODEL} --served-model-name base --lora-paths a={ADAPTER}",
}


def write_spec(folder, entries, adapters_by_name):
    spec = yaml.safe_load((SPECS / "swaps.yaml").read_text())
    spec |= {"model": str(MODEL), "cases": str(SPECS / spec["cases"]), "adapters": adapters_by_name, "matrix": entries}
    (folder / "matrix.yaml").write_text(json.dumps(spec))
    return folder / "matrix.yaml"


def outcomes(cell):
    return {way: swap["outcome"] for way, swap in cell["checks"]["swap"]["swaps"].items()}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    """Both offline engines, with the embedded adapter and with one so weak that replacing it is a small update."""
    folder = tmp_path_factory.mktemp("swaps")
    weights = shutil.copytree(ADAPTER, folder / "weak") / "adapter_model.safetensors"
    save_file({key: value / 200 if "lora_B" in key else value for key, value in load_file(weights).items()}, weights)
    entries = [
        {"engine": "vllm", "packages": {"vllm": "0.32.0"}},
        {"engine": "sglang", "packages": {"sglang": "0.5.20"}},
    ]
    return write_spec(folder, entries, {"router": str(ADAPTER), "weak": "./weak"})


@pytest.fixture(scope="module")
def offline(job, spec):
    return job("run", spec)


def test_vllm_reuses_the_old_prefix_from_one_folder_even_after_a_small_update(offline):
    for cell in offline["cells"][2:4]:
        finding = cell["checks"]["swap"]
        assert finding["failed_ways"] == ["in_place_same_folder", "reload_same_folder", "new_id_same_folder"]
        assert finding["safe_ways"] == ["in_place_new_folder", "reload_new_folder", "new_id_new_folder", "new_name"]
        assert (finding["cause"]["kind"], finding["cause"]["fields"]["error"] < 1e-4) == ("stale_cache", True)
        assert [risk["cause"]["code"] for risk in cell["risks"]] == ["stale_adapter", "adapter_reread"]
    assert offline["cells"][3]["checks"]["swap"]["swaps"]["reload_same_folder"]["from_new"] < 0.05


def test_vllms_code_for_the_cpu_gives_a_request_with_no_adapter_its_neighbours(offline):
    finding = offline["cells"][2]["checks"]["batch"]
    assert (finding["failed_ways"], finding["cause"]["code"]) == (["unadapted"], "neighbours_adapter_on_cpu")


def test_sglang_is_safe_in_each_way_that_it_takes(offline):
    for cell in offline["cells"][4:]:
        assert (cell["status"], cell["risks"], len(cell["checks"]["batch"]["ways"])) == ("agree", [], 7)
        safe = ["reload_same_folder", "reload_new_folder", "from_tensors", "new_name"]
        assert cell["checks"]["swap"]["safe_ways"] == safe


@pytest.mark.extra
def test_vllms_kernels_for_the_gpu_keep_a_batchs_adapters_apart(job, tmp_path):
    entry = {"engine": "vllm", "packages": {"vllm": "0.32.0"}, "settings": {"kernels": "triton"}}
    _, cell = job("run", write_spec(tmp_path, [entry], {"router": str(ADAPTER)}))["cells"]
    assert (cell["failed_checks"], cell["cause"]["kind"]) == (["swap"], "stale_cache")
    assert "unadapted" in cell["checks"]["batch"]["ways"]


@pytest.mark.extra
def test_check_swaps_under_a_command_that_allows_it_and_proves_the_remedy(tool, tmp_path):
    serve = f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 {COMMANDS[VLLM]}"
    arguments = [f"--model={MODEL}", f"--serve={serve}", f"--engine={VLLM}", *ON_THE_CPU]
    matrix = tool.json("check", ADAPTER, *arguments, cwd=tmp_path)
    assert (matrix["cells"][1]["failed_checks"], matrix["cells"][1]["cause"]["kind"]) == (["swap"], "stale_cache")
    assert (matrix["remedy"]["proved"], matrix["remedy"]["command"][-1]) == (True, "--no-enable-prefix-caching")


@pytest.fixture(scope="module", params=[VLLM, pytest.param(SGLANG, marks=pytest.mark.extra)])
def server(request, tool, spec, offline):
    """The release and the address of a server that was started by hand."""
    with by_hand.started(tool, spec, request.param, COMMANDS[request.param].split(), spec.parent, LOADING) as url:
        yield request.param, url


def listed(url):
    return [model["id"] for model in requests.get(f"{url}/models", timeout=60).json()["data"]]


def test_a_running_server_is_left_as_it_was_even_when_the_check_is_interrupted(tool, server, tmp_path):
    release, url = server
    before = listed(url)
    arguments = ["check", ADAPTER, f"--model={MODEL}", f"--url={url}", "--swap", *ON_THE_CPU]
    command = [sys.executable, "-m", "lora_parity", *arguments]
    # A job in the background inherits that Ctrl-C is ignored.
    heed_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, cwd=tmp_path, env=tool.env, preexec_fn=heed_ctrl_c) as checking:
        while listed(url) == before and checking.poll() is None:
            time.sleep(0.02)
        checking.send_signal(signal.SIGINT)
    assert (checking.returncode, listed(url)) == (130, before)

    matrix = tool.json(*arguments, cwd=tmp_path)
    assert listed(url) == before
    if release == VLLM:
        assert outcomes(matrix["cells"][1])["reload_same_folder"] == "stale_cache"
        assert matrix["remedy"] == {"command": [], "proved": True, "safe_way": "reload_new_folder"}
    else:
        assert (matrix["cells"][1]["status"], outcomes(matrix["cells"][1])["reload_same_folder"]) == ("agree", "safe")


@pytest.fixture(scope="module")
def live(tool, server, tmp_path_factory):
    """What `lora_parity.live` says in a trainer's process."""
    release, url = server
    folder = tmp_path_factory.mktemp("live")
    env = tool.env | {"PYTHONPATH": f"{ROOT / 'matrix'}:{ROOT / 'harness'}"}
    script = Path(adapters.__file__).with_name("live_training.py")
    awkward.with_peft(script, url, release.partition("=")[0], folder, env=env)
    return json.loads((folder / "verdicts.json").read_text()) | {"release": release}


def test_twenty_healthy_steps_raise_no_alarm_and_a_skipped_sync_is_caught_at_the_next_call(live):
    expected = [("agree", None)] * 20 + [("differs", "stale_adapter"), ("agree", None)]
    assert [(verdict["status"], verdict["kind"]) for verdict in live["loop"]] == expected
    assert live["logged"] == [0] * 20 + [1, 0]
    assert [(verdict["status"], verdict["kind"]) for verdict in live["loop_in_bfloat16"]] == expected


def test_comparing_changes_nothing_in_training(live):
    assert (live["trains_alike"], live["state_is_kept"]) == (True, True)


def test_each_fault_of_a_sync_is_told_from_the_others(live):
    kinds = {name: verdict["kind"] for name, verdict in live.items() if isinstance(verdict, dict)}
    is_vllm = live["release"] == VLLM
    assert kinds == {
        "healthy": None,
        "base": "adapter_ignored",
        "same_folder": "stale_cache" if is_vllm else None,
        "new_folder": None,
        "tempered": "logprobs_temperature" if is_vllm else None,
        "untempered": None if is_vllm else "logprobs_temperature",
        **dict.fromkeys(("scale 0.5", "scale 0.9", "scale 2"), "adapter_scaled"),
        "first_call": "stale_adapter",
    }
    for factor in (0.5, 0.9, 2):
        assert live[f"scale {factor}"]["fields"]["factor"] == pytest.approx(factor, rel=0.001)
