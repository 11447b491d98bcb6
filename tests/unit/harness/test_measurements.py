"""The harness's measurements, with engines that exist only here."""

import json
import tempfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from lora_parity.core.checks import TRIAL_CASES
from lora_parity_harness import requests
from lora_parity_harness.batching import try_each_way
from lora_parity_harness.engines.base import Lacking, LoadedEngine, Refusal, ServingEngine
from lora_parity_harness.engines.generation import sampling_settings
from lora_parity_harness.measurements import SCORED_AT_ONCE, choose, measure, pieces, scoring_groups
from lora_parity_harness.model_files import model_config
from lora_parity_harness.protocol import Setup
from lora_parity_harness.requests import Batch, Choices, Draws, Media, Prompt, TracedPrompt, text_prompts
from lora_parity_harness.variations import config_of


@pytest.fixture
def adapter(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 1, "lora_alpha": 4}))
    values = np.array([1.5, -2])
    tensors = {"a.lora_A": np.float32(values), "a.lora_B": np.float32(values)}
    save_file(tensors | {"b.lora_B": values.astype(ml_dtypes.bfloat16)}, tmp_path / "adapter_model.safetensors")
    return str(tmp_path)


class Unable(LoadedEngine):
    """Has every method that an engine needs, and fails if one is called."""

    def fail(self, *_):
        raise AssertionError("the engine was called")

    describe = use_adapter = tokenize = encode = decode = spell = fail
    score = generate = generate_together = sample = fail


class Server(Unable, ServingEngine):
    """Answers with the prompt and the adapter that it really used, and has the fault that it is given."""

    slots, caches_prefixes = 2, True

    def __init__(self, fault):
        self.fault, self.cache, self.stale = fault, {}, {}

    def generate_together(self, prompts, settings):
        prompts = [(prompt.ids, folder) for prompt, folder in prompts]
        if self.fault == "unadapted":
            prompts = [(ids, folder or prompts[0][1]) for ids, folder in prompts]
        evicts = self.fault == "mixed" and len({folder for _, folder in prompts} - {None}) > self.slots
        used = [
            (ids, prompts[0][1] if evicts and folder else self.stale.get(folder, folder)) for ids, folder in prompts
        ]
        if self.fault == "cached" and len(used[0][0]) > 4:
            used = [(ids, self.cache.setdefault(tuple(ids), folder)) for ids, folder in used]
        return [{"ids": ids[self.fault == "crowded" and at > 8 :], "by": by} for at, (ids, by) in enumerate(used)]

    def forget_prefixes(self):
        self.cache.clear()

    def unload(self, folder):
        self.stale.pop(folder, None)

    def replace(self, old, new):
        self.stale = {new: old} if self.fault == "reloaded" else {}


@pytest.mark.parametrize("fault", [None, "crowded", "mixed", "unadapted", "cached", "reloaded"])
def test_each_way_of_sending_shows_its_own_fault(adapter, fault):
    server = Server(fault)
    item = try_each_way(server, adapter, {}, Batch(text_prompts([[1, 2], [3, 4, 5]]), Prompt([6] * 9), crowd=20))
    assert len(item.pop("neighbours")) == len(item["unadapted"]) == len(item["mixed"]) == 6
    failed = [way for way, pairs in item.items() if any(alone != sent for alone, sent in pairs)]
    assert failed[:1] == [fault] * bool(fault)
    assert not server.stale


def test_the_tokens_in_a_batchs_pairs_are_spelled_too():
    class Spelling(Unable):
        def spell(self, ids):
            return chr(*ids)

    item = {"unadapted": [({"ids": [65], "top": [[(66, -1.0)]]}, {"ids": [67]})]}
    assert pieces(Spelling(), [item]) == {"65": "A", "66": "B", "67": "C"}


class Letters(Unable):
    def use_adapter(self, folder):
        pass

    def tokenize(self, prompt):
        return self.encode(prompt if isinstance(prompt, str) else f"<{prompt[0]['content']}>")

    def encode(self, text):
        return list(text.encode())

    def score(self, prompt):
        return {"logprobs": [-0.5 if token == ord("b") else -1.0 for token in prompt.ids[1:]]}


@pytest.mark.parametrize(
    ("prompt", "logprobs"), [("Q:", [-3, -2]), ("Q:\n", [-2, -1]), ([{"role": "user", "content": "Q"}], [-2, -1])]
)
def test_a_choice_is_scored_after_the_prompt_with_a_space_where_one_is_missing(prompt, logprobs):
    assert choose(Letters(), Choices(prompt, ["aa", "bb"])) == {"logprobs": logprobs, "text": "bb"}


SETUP = Setup("engine", "model", "tokenizer", "cpu", "float32", 8, "module")
TEXT = Prompt([1, 2])
PICTURE = Prompt([1, 2], (Media("image/png", "AAAA"),))


@pytest.mark.parametrize(
    "with_media",
    [
        requests.ScoreRequest([TEXT, PICTURE]),
        requests.NextTokenRequest([PICTURE]),
        requests.GenerateRequest([PICTURE]),
        requests.BatchRequest([Batch([TEXT, PICTURE], TEXT, crowd=1)]),
        requests.BatchRequest([Batch([TEXT], PICTURE, crowd=1)]),
        requests.SampleRequest([Draws(PICTURE, 1)]),
        requests.TraceRequest([TracedPrompt(PICTURE, [0])]),
    ],
    ids=lambda request: request.measurement,
)
def test_media_are_refused_before_an_engine_that_takes_none_is_called(with_media):
    with pytest.raises(Lacking, match="a prompt has media"):
        next(measure(Unable(), SETUP, with_media))


def test_an_engine_that_takes_media_is_given_them():
    class Viewer(Letters):
        takes_media = True

        def score(self, prompt):
            return {"text": prompt.media[0].mime_type}

    assert list(measure(Viewer(), SETUP, requests.ScoreRequest([PICTURE]))) == [{"ids": [1, 2], "text": "image/png"}]


def test_sampling_settings_are_for_one_token_and_turn_top_k_off_in_the_engines_way():
    names = {"max_new_tokens": "max_tokens"}
    given = {"max_new_tokens": 9, "do_sample": True, "top_k": 0, "top_p": 0.5}
    assert sampling_settings(given, names, "it") == {"max_tokens": 1, "top_k": -1, "top_p": 0.5}
    with pytest.raises(Refusal, match="beams"):
        sampling_settings({"num_beams": 2}, names, "it")


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=3).map(lambda ids: ids * 150), max_size=40))
def test_scoring_groups_keep_the_order_and_their_bound_and_never_hold_a_sequence_twice(sequences):
    def grouped(sequences):
        return [[prompt.ids for prompt in group] for group in scoring_groups(text_prompts(sequences))]

    groups = grouped(sequences)
    assert [ids for group in groups for ids in group] == sequences
    assert all(len(group) * max(map(len, group)) <= SCORED_AT_ONCE for group in groups)
    assert all(len(set(map(tuple, group))) == len(group) for group in groups)
    first = grouped(sequences[:TRIAL_CASES])
    assert groups[: len(first)] == first


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_are_read_however_they_were_saved(tmp_path, encoding):
    for name in ("adapter_config.json", "config.json"):
        (tmp_path / name).write_text('{"r": 8}', encoding)
    assert config_of(str(tmp_path)) == model_config(str(tmp_path)) == {"r": 8}
