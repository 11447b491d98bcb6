"""Has the harness's own code make every kind of call against one release's signatures."""

import contextlib
import dataclasses
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from lora_parity.core.engines import ENGINES
from lora_parity_harness.engines.base import Refusal
from lora_parity_harness.engines.http_api import Api
from lora_parity_harness.measurements import measure
from lora_parity_harness.protocol import Setup
from lora_parity_harness.requests import (
    Batch,
    BatchRequest,
    Draws,
    GenerateRequest,
    Prompt,
    SampleRequest,
    ScoreRequest,
    TokenizeRequest,
)
from standins import Breach, Release

SETTINGS = [
    *({"attention": name} for name in ("flashinfer", "flash_attention")),
    *({name: value} for name in ("prefix_caching", "eager") for value in (True, False)),
    *({"quantization": name} for name in ("bitsandbytes", "awq", "gptq")),
    *({"rope_scaling": value} for value in ({"rope_type": "dynamic", "factor": 2.0}, "none")),
    *({"sliding_window": value} for value in (False, 512)),
    {"lora_backend": "triton"},
    {"tensor_parallel": 2},
    {"tokenizer_mode": "slow"},
]
SHORT = {"max_new_tokens": 2}
GENERATION = [
    {"min_new_tokens": 1},
    {"repetition_penalty": 1.1},
    {"eos_token_id": [2]},
    {"stop_strings": ["a"]},
    {"num_beams": 2},
    {"num_beams": 2, "length_penalty": 2.0},
    {"num_beams": 2, "early_stopping": True},
]
SAMPLING = [{"temperature": 0.5}, {"top_p": 0.9}, {"top_k": 0}, {"min_p": 0.1}]
IDS = [5, 6]
#: No release may refuse these.
CORE = ("start", "score", "greedy")


@dataclasses.dataclass
class Report:
    breaches: list = dataclasses.field(default_factory=list)
    #: What the harness says that the release lacks, with its reason.
    refused: dict = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def of(self, engine, what):
        try:
            yield
        except Refusal as refusal:
            self.refused[f"{engine}: {what}"] = str(refusal)
            self.breaches += [f"{engine}: {what} is refused: {refusal}"] * (what in CORE)
        except (Breach, Exception) as error:
            self.breaches.append(f"{engine}: {what}: {'' if isinstance(error, Breach) else repr(error)}{error}")


def _requests(adapter):
    prompt = Prompt(IDS)
    batch = Batch([prompt, Prompt([*IDS, 7])], prompt, crowd=2)
    return {
        "tokenize": TokenizeRequest(["text"]),
        "chat": TokenizeRequest([[{"role": "user", "content": "text"}]]),
        "score": ScoreRequest([prompt], adapter),
        "greedy": GenerateRequest([prompt], adapter, SHORT),
        "batch": BatchRequest([batch], adapter, SHORT),
        **{str(more): GenerateRequest([prompt], adapter, SHORT | more) for more in GENERATION},
        **{str(more): SampleRequest([Draws(prompt, 2)], adapter, more) for more in SAMPLING},
    }


def _folder(parent, name, file, **config):
    (parent / name).mkdir()
    (parent / name / file).write_text(json.dumps(config))
    return str(parent / name)


def _setups(engine, folder):
    """Each under what it tries."""
    adapter = _folder(folder, "adapter", "adapter_config.json", r=8)
    unusual = _folder(folder, "unusual", "adapter_config.json", r=300, target_modules=["embed_tokens"])
    models = {
        kind: _folder(folder, kind or "model", "config.json", quantization_config={"quant_method": kind})
        for kind in (None, "awq", "gptq")
    }
    plain = Setup(
        engine, models[None], models[None], "cuda", "float16", 1024, ENGINES[engine].module, adapters=[adapter]
    )
    setups = {"start": plain, "no adapter": dataclasses.replace(plain, adapters=[])}
    setups["the CPU"] = dataclasses.replace(plain, device="cpu")
    setups["high rank and embeddings"] = dataclasses.replace(plain, adapters=[unusual])
    for settings in SETTINGS:
        model = models.get(settings.get("quantization"), models[None])
        setups[str(settings)] = dataclasses.replace(plain, model=model, settings=settings)
    return setups


@contextlib.contextmanager
def _installed(release, others, folder):
    versions = {release.package: release.version, "transformers": "5.0.0"}
    with (
        patch.dict(sys.modules, release.modules()),
        patch.dict(os.environ),
        patch("importlib.metadata.version", lambda name: versions.get(name, "0.0")),
        patch("subprocess.Popen", release.process),
        patch.object(Api, "call", lambda _, route, body=None, **__: release.request(route, body, others)),
        patch.object(tempfile, "tempdir", str(folder)),
    ):
        before = set(os.environ)
        yield
        for name in set(os.environ) - before:
            used = name != "VLLM_ALLOW_RUNTIME_LORA_UPDATING" or "/v1/load_lora_adapter" in release.checked
            if name.startswith("VLLM_") and used and name not in release.signatures["variables"]:
                raise Breach(f"the variable {name} is not read")


def check(release, others):
    report = Report()
    for engine in (release.package, f"{release.package}-server"):
        with tempfile.TemporaryDirectory() as name, report.of(engine, "variables"), _installed(release, others, name):
            module = importlib.import_module(ENGINES[engine].module)
            for what, setup in _setups(engine, Path(name)).items():
                release.tokenizer.is_fast = "tokenizer_mode" not in setup.settings
                with report.of(engine, what):
                    started = module.start(setup)
                    started.describe()
                    requests = _requests(next(iter(setup.adapters), None))
                    for asked, request in requests.items() if what in ("start", "no adapter") else ():
                        with report.of(engine, asked if what == "start" else f"{asked} with {what}"):
                            list(measure(started, setup, request))
                    if setup.settings.get("prefix_caching"):
                        list(measure(started, setup, requests["batch"]))
    return report


def check_all(signatures):
    """`signatures` has each release's under `package version`. Yields each release with its report."""
    releases = [Release(*name.split(), found) for name, found in signatures.items()]
    for release in releases:
        yield release, check(release, [other for other in releases if other.package == release.package])
