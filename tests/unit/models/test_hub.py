"""Fetches from a hub on loopback with the real client. Each `Command` stands for one call of the API."""

import json
import os
import time

import pytest

from lora_parity.core.cache import Cache
from lora_parity.core.errors import HubRefused, HubUnreachable
from lora_parity.models.fetch import Sources
from lora_parity.models.file_lists import files_in
from lora_parity.spec.locations import Location
from support.notes import Notes

ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"first"}
RETRAINED = ADAPTER | {"adapter_model.safetensors": b"second"}
COMPANIONS = {
    "additional_chat_templates/tools.jinja": b"tools",
    "chat_template.jinja": b"template",
    "generation_config.json": b"{}",
    "tokenizer.json": b"{}",
}
MODEL = {"config.json": b'{"torch_dtype": "float32"}', "tokenizer.json": b"{}"}


class Command(Notes):
    def __init__(self, *, offline=False, **options):
        super().__init__()
        self.cache = Cache.default(offline=offline)
        self.options = options

    def get(self, text="me/repo", kind="adapter"):
        return Sources(self.cache, self, **self.options).get(Location(text, "here"), kind)

    def weights(self, text="me/repo"):
        return (self.get(text).folder() / "adapter_model.safetensors").read_bytes()


@pytest.fixture(params=["--offline", "HF_HUB_OFFLINE", "down", "503", "429"])
def cut_off(request, hub, monkeypatch):
    """Returns a function that takes the hub away in one of these ways, and returns the next command."""

    def cut():
        hub.asked.clear()
        if request.param == "HF_HUB_OFFLINE":
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        if request.param == "down":
            hub.stop()
        if request.param.isdigit():
            hub.status = int(request.param)
        return Command(offline=request.param == "--offline")

    yield cut
    assert len(hub.asked) == (1 if request.param.isdigit() else 0)


def fetch_as_transformers_does(*files):
    from huggingface_hub import hf_hub_download

    for file in files:
        hf_hub_download("me/repo", file)


def make_older(folder, days):
    then = time.time() - days * 24 * 3600 - 60
    for file in folder.rglob("*"):
        os.utime(file, (then, then))


@pytest.mark.parametrize(("text", "branch"), [("me/repo", "main"), ("me/repo@v1", "v1"), ("me/repo@a/b", "a/b")])
def test_a_command_keeps_to_one_commit_and_the_next_sees_a_new_one(hub, text, branch):
    commit = hub.push("me/repo", ADAPTER, branch)
    first = Command()
    before = first.get(text)
    hub.push("me/repo", RETRAINED, branch)
    assert (first.weights(text), first.get(text, "companions").revision) == (b"first", commit)
    assert sum(path.startswith("/api/") for path in hub.asked) == 1
    assert first.texts == [f"{text} is at commit {commit[:12]} on the hub."]
    second = Command()
    assert second.weights(text) == b"second"
    assert second.get(text).digest != before.digest


def test_a_commit_that_was_seen_asks_nothing(hub):
    commit = hub.push("me/repo", ADAPTER)
    Command().weights()
    hub.push("me/repo", RETRAINED)
    hub.asked.clear()
    pinned = Command()
    assert (pinned.weights(f"me/repo@{commit}"), hub.asked, pinned.texts) == (b"first", [], [])


def test_without_the_hub_the_last_commit_is_used_and_its_age_is_told(hub, cache, cut_off):
    commit = hub.push("me/repo", ADAPTER | COMPANIONS)
    online = Command().get()
    online.folder()
    make_older(cache.root / "hub", days=3)
    command = cut_off()
    assert (command.weights(), command.get().digest) == (b"first", online.digest)
    assert (command.get(kind="companions").folder() / "chat_template.jinja").read_bytes() == b"template"
    (note,) = command.texts
    assert note.startswith("me/repo is taken from the cache, since ")
    assert note.endswith(f"commit {commit[:12]}, as of 3 days ago.")


def test_files_that_only_the_hubs_own_cache_has_are_used(hub, cut_off):
    commit = hub.push("me/repo", ADAPTER | COMPANIONS)
    fetch_as_transformers_does(*ADAPTER, "chat_template.jinja")
    command = cut_off()
    assert (command.weights(), command.get().revision) == (b"first", commit)
    assert (command.get(kind="companions").folder() / "chat_template.jinja").is_file()
    assert "It may have more files than the cache has" in command.texts[0]


def test_files_that_are_known_to_be_missing_are_named_at_once(hub, cut_off):
    hub.push("me/repo", ADAPTER | {"chat_template.jinja": b""})
    Command().get()
    fetch_as_transformers_does(*ADAPTER)
    with pytest.raises(HubUnreachable, match=r"lacks chat_template\.jinja of commit"):
        cut_off().weights()


def test_part_of_a_commit_does_not_share_its_records_with_the_whole(hub):
    hub.push("me/repo", ADAPTER | COMPANIONS)
    fetch_as_transformers_does(*ADAPTER)
    assert Command(offline=True).get().digest != Command().get().digest


def test_offline_the_later_of_the_two_caches_counts(hub, cache, tmp_path):
    hub.push("me/repo", ADAPTER)
    Command().weights()
    make_older(cache.root / "hub", days=2)
    hub.push("me/repo", RETRAINED)
    fetch_as_transformers_does(*ADAPTER)
    assert Command(offline=True).weights() == b"second"
    make_older(tmp_path / "hf", days=1)
    hub.push("me/repo", ADAPTER | {"adapter_model.safetensors": b"third"})
    Command().weights()
    assert Command(offline=True).weights() == b"third"


@pytest.mark.parametrize(
    ("kind", "fetched", "problem"),
    [
        ("adapter", ["adapter_config.json"], "adapter_model.safetensors"),
        ("adapter", ["config.json"], "has no adapter files"),
        ("tokenizer", ["config.json"], "has no tokenizer files"),
        ("model", ["tokenizer.json"], "has no config.json"),
        ("model", ["config.json"], "has no weights"),
        ("model", ["config.json", "model.safetensors.index.json", "model-1.safetensors"], "lacks model-2.safetensors"),
    ],
)
def test_too_few_cached_files_are_no_fault_of_the_repository(hub, kind, fetched, problem):
    shards = {"a": "model-1.safetensors", "b": "model-2.safetensors"}
    index = {"model.safetensors.index.json": json.dumps({"weight_map": shards}).encode()}
    hub.push("me/repo", ADAPTER | MODEL | index | dict.fromkeys(shards.values(), b"weights"))
    fetch_as_transformers_does(*fetched)
    with pytest.raises(HubUnreachable, match=f"the cached copy of `me/repo` .*{problem}"):
        Command(offline=True).get(kind=kind).folder()


@pytest.mark.parametrize("status", [401, 403, 404])
def test_no_cached_copy_stands_in_for_a_repository_that_the_hub_refuses(hub, status):
    hub.push("me/repo", ADAPTER)
    Command().weights()
    hub.status = status
    with pytest.raises(HubRefused):
        Command().get()
    assert Command(offline=True).weights() == b"first"


def test_with_refresh_no_cached_copy_stands_in_for_a_hub_that_is_down(hub):
    hub.push("me/repo", ADAPTER)
    Command().weights()
    hub.status = 503
    with pytest.raises(HubUnreachable):
        Command(refresh=True).get()


def test_an_adapter_comes_with_its_companions_and_side_files_but_no_trainers_state(hub):
    wanted = ADAPTER | COMPANIONS | {"non_lora_trainables.bin": b"trained", "adapters.safetensors": b"trained"}
    unwanted = ["optimizer.pt", "training_args.bin", "model.safetensors", "model.gguf", "checkpoint-1/head.pt"]
    hub.push("me/repo", wanted | dict.fromkeys(unwanted, b"large"))
    assert files_in(Command().get().folder()) == sorted(wanted)


@pytest.mark.parametrize("kind", ["tokenizer", "companions"])
def test_a_tokenizer_comes_with_its_named_templates(hub, kind):
    hub.push("me/repo", ADAPTER | COMPANIONS)
    assert files_in(Command().get(kind=kind).folder()) == sorted(["adapter_config.json", *COMPANIONS])


def test_a_model_in_bin_files_has_its_parameters_counted(hub):
    weights = dict.fromkeys(["pytorch_model-1.bin", "pytorch_model-2.bin", "onnx/model.bin"], bytes(1000))
    hub.push("me/repo", MODEL | weights)
    assert Command().get(kind="model").parameters == 500


@pytest.mark.parametrize("wanted", [False, True])
def test_consolidated_weights_are_fetched_only_for_an_engine_that_prefers_them(hub, wanted):
    hub.push("me/repo", MODEL | dict.fromkeys(["model.safetensors", "consolidated.safetensors"], bytes(1000)))
    model = Command(consolidated=wanted).get(kind="model")
    assert ((model.folder() / "consolidated.safetensors").exists(), model.parameters) == (wanted, 250)
