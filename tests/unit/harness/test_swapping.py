"""The copies that stand for other adapters, and the steps of a swap, with an engine that exists only here."""

import contextlib
import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lora_parity_harness.decoys import decoy, opposite
from lora_parity_harness.engines.base import Refusal, Swapper
from lora_parity_harness.protocol import Mailbox
from lora_parity_harness.requests import Prompt
from lora_parity_harness.swapping import try_each_swap
from lora_parity_harness.variations import config_of

A = np.arange(12, dtype=np.float32).reshape(4, 3)
B = np.arange(1, 9).reshape(2, 4).astype(ml_dtypes.bfloat16)


def write_adapter(folder, modules, **config):
    folder.mkdir()
    config = {"r": 4, "lora_alpha": 8, "target_modules": list(modules), **config}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {}
    for module in [f"layers.{layer}.{name}" for layer in (0, 1) for name in modules]:
        tensors |= {f"{module}.lora_A.weight": A, f"{module}.lora_B.weight": B}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return str(folder)


def tensors_of(adapter):
    return {key: value.tolist() for key, value in load_file(f"{adapter}/adapter_model.safetensors").items()}


def modules_of(adapter):
    return {key.partition(".lora_")[0] for key in tensors_of(adapter)}


@pytest.fixture
def adapter(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return write_adapter(tmp_path / "adapter", ["q_proj", "v_proj", "down_proj"])


def test_the_opposite_has_the_other_sign_and_leaves_the_adapter_alone(adapter):
    for folder, b in ((opposite(adapter), -B), (adapter, B)):
        tensors = tensors_of(folder)
        assert (tensors["layers.1.q_proj.lora_A.weight"], config_of(folder)["r"]) == (A.tolist(), 4)
        assert tensors["layers.1.q_proj.lora_B.weight"] == b.tolist()


def test_the_first_decoy_has_half_the_rank_and_the_second_fewer_targets(adapter):
    first, second, third = (decoy(adapter, number) for number in range(3))
    tensors = tensors_of(first)
    assert (config_of(first)["r"], tensors["layers.0.down_proj.lora_A.weight"]) == (2, A[:2].tolist())
    assert tensors["layers.0.down_proj.lora_B.weight"] == (-B[:, :2]).tolist()
    assert config_of(second)["target_modules"] == ["q_proj", "v_proj"]
    assert modules_of(second) == {module for module in modules_of(adapter) if "down" not in module}
    assert (config_of(third)["lora_alpha"], modules_of(third)) == (8 / 3, modules_of(adapter))


def test_a_decoy_keeps_what_an_engine_needs_whole(adapter, tmp_path):
    joined = write_adapter(tmp_path / "joined", ["q_proj", "v_proj"], rank_pattern={"q_proj": 4})
    assert config_of(decoy(joined, 0))["r"] == 4
    assert modules_of(decoy(joined, 1)) == {"layers.0.q_proj", "layers.0.v_proj"}


class Remembering(Swapper):
    """Answers with the sign of the weights that it has loaded, and that of its cached prefix."""

    methods = ("in_place", "reload", "new_name")

    def __init__(self, on_request=lambda: None):
        self.loaded, self.prefixes, self.on_request = {}, {}, on_request

    def swapper(self):
        return self

    def load(self, name, folder):
        self.loaded[name] = folder, np.sign(tensors_of(folder)["layers.0.q_proj.lora_B.weight"][0][0])

    def replace(self, name, folder, method):
        if method == "in_place":
            raise Refusal("it is loaded already")
        self.load(name, folder)

    def unload(self, name):
        self.loaded.pop(name, None)

    def cache_block(self):
        return 16

    @contextlib.contextmanager
    def without_cached_prefixes(self):
        self.prefixes.clear()
        yield

    def generate_together(self, prompts, settings):
        self.on_request()
        ((_, name),) = prompts
        folder, sign = self.loaded[name]
        return [{"top": [(self.prefixes.setdefault((name, folder), sign), sign)]}]


@pytest.fixture
def mailbox(tmp_path):
    (tmp_path / "mailbox").mkdir()
    return Mailbox(tmp_path / "mailbox")


def test_each_way_has_the_old_weights_answer_first_and_leaves_nothing_behind(adapter, mailbox):
    engine = Remembering()
    answers = try_each_swap(engine, adapter, [Prompt([1, 2])], mailbox)
    assert (answers["new"], answers["old"]) == ([(1, 1)], [(-1, -1)])
    assert answers["ways"] == {
        **{way: {"refused": "it is loaded already"} for way in ("in_place_same_folder", "in_place_new_folder")},
        "overwritten": {"refused": "it is loaded already"},
        "reload_same_folder": {"answers": [(-1, 1)], "without_prefixes": [(1, 1)]},
        **{way: {"answers": [(1, 1)], "without_prefixes": [(1, 1)]} for way in ("reload_new_folder", "new_name")},
    }
    assert (engine.loaded, list(Path(mailbox.folder).iterdir())) == ({}, [])


@pytest.mark.parametrize("requests_before", range(12))
def test_whenever_it_is_stopped_it_unloads_before_it_may_be_killed(adapter, mailbox, requests_before):
    requests = iter(range(100))

    def stop_in_time():
        assert mailbox.must_clean_up.exists()
        if next(requests) == requests_before:
            mailbox.stop.touch()

    engine = Remembering(stop_in_time)
    with pytest.raises(InterruptedError):
        try_each_swap(engine, adapter, [Prompt([1, 2])], mailbox)
    assert (engine.loaded, list(mailbox.folder.iterdir())) == ({}, [mailbox.stop])
