"""The entries that `check` drafts for llama.cpp and Ollama, and the options that it refuses."""

import json

import pytest

from lora_parity import api
from lora_parity.core.cache import Cache
from lora_parity.core.errors import InputError
from lora_parity.core.events import LogListener
from lora_parity.workflows import check as check_package
from lora_parity.workflows.check.spec_writing import _servers
from support import gguf_files, serving

LLAMA = {"engine": "llama.cpp", "plain": True, "packages": {"llama.cpp": "1"}}


@pytest.fixture
def drafted(tmp_path, monkeypatch, cache):
    """Gives a function that returns the entries for some keywords of `check`, with paths from the current folder."""
    monkeypatch.chdir(tmp_path)
    serving.write_model(tmp_path / "model")
    serving.write_adapter(tmp_path / "adapter")
    for name in ("merged", "pair"):
        (tmp_path / name).mkdir()
    for name in ("merged/f16", "merged/q8", "merged/mmproj-f16", "pair/base"):
        gguf_files.written(tmp_path / f"{name}.gguf")
    gguf_files.written(tmp_path / "pair/lora.gguf", kind="adapter")
    (tmp_path / "merged/Modelfile").write_text("FROM q8.gguf")

    def draft(options, adapter, *_):
        return _servers(options, adapter, adapter.base_model(None), None, Cache.default(), LogListener()).entries

    monkeypatch.setattr(check_package, "measure", draft)

    def call(engines=("llama.cpp==1",), **keywords):
        entries = api.check("./adapter", engines=engines, **keywords)
        return json.loads(json.dumps(entries).replace(f"{tmp_path}/", ""))

    return call


def test_a_file_is_a_merged_model_or_an_adapter_as_its_header_says(drafted):
    assert drafted(export="merged/q8.gguf") == [LLAMA | {"adapters": {"adapter": {"merged": "merged/q8.gguf"}}}]
    assert drafted(export="pair/lora.gguf") == [LLAMA | {"adapters": {"adapter": "pair/lora.gguf"}}]


def test_a_folder_gives_each_of_its_models_and_ollama_its_modelfile(drafted):
    assert drafted(export="pair") == [LLAMA | {"model": "pair/base.gguf", "adapters": {"adapter": "pair/lora.gguf"}}]
    first, second, third = drafted(["llama-server==1", "ollama==2"], export="merged")
    assert [entry["adapters"]["adapter"]["merged"] for entry in (first, second)] == [
        "merged/f16.gguf",
        "merged/q8.gguf",
    ]
    assert third == {"serve": "@merged/Modelfile", "packages": {"ollama": "2"}}


def test_quantisations_are_an_axis_in_any_letter_case(drafted):
    assert drafted(quantizations=["F16, Q8_0"]) == [LLAMA | {"settings": {"quantization": ["f16", "q8_0"]}}]


def test_a_merged_checkpoint_is_given_to_vllms_plain_command(drafted, tmp_path):
    serving.write_model(tmp_path / "checkpoint")
    (entry,) = drafted(["vllm==1"], export="checkpoint")
    assert entry["serve"].endswith("vllm serve checkpoint")


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"engines": ["vllm==1"], "export": "merged/q8.gguf"}, "only llama.cpp and Ollama"),
        ({"engines": ["vllm==1"], "quantizations": ["q8_0"]}, "--quantization would have no effect"),
        ({"quantizations": ["q8"]}, "q8_0"),
        ({"export": "merge"}, "Did you mean `merged`"),
        ({"export": "merged/Modelfile"}, "takes no Modelfile"),
        ({"export": "pair", "serve": "@merged/Modelfile"}, "--export would have no effect"),
        ({"serve": "@merged/Modelfile"}, "--serve is for ollama"),
        ({"served_as": "a"}, "--served-as would have no effect"),
        ({"programs": ["model"]}, "holds neither"),
        ({"pythons": ["model"]}, "give your own with --programs"),
    ],
)
def test_an_option_that_does_not_fit_is_refused(drafted, keywords, cause):
    with pytest.raises(InputError, match=cause):
        drafted(**keywords)
