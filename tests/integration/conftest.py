"""Real engines, real Docker and the real index. What is missing fails, but for a model that the hub withholds.

Building environments and starting engines takes nearly all the time. So all tests share one cache, and a new test
should take the pins, model and cases of one that is here: its environments and its reference's records are then free.

The files run in two processes side by side, since an engine spends most of its start on one core.
"""

import functools
import json
import os
import shutil
import tempfile
from pathlib import Path

import docker
import pytest
import yaml
from huggingface_hub import hf_hub_download

import awkward
from integration.tool import ON_THE_CPU, SPECS, Tool
from support import adapters

#: It names the cache of all the tests, which starts empty and is removed afterwards unless this is set from outside.
CACHE_VARIABLE = "LORA_PARITY_TEST_CACHE"
#: These files share fixtures or build images, so one process runs them all.
TOGETHER = ("test_commands", "test_engines", "test_searches", "test_servers")


def pytest_configure(config):
    """The processes that run the tests are started after this, and so get the same cache."""
    if CACHE_VARIABLE not in os.environ:
        os.environ[CACHE_VARIABLE] = tempfile.mkdtemp(prefix="lora-parity-tests-")
        config.add_cleanup(functools.partial(shutil.rmtree, os.environ[CACHE_VARIABLE]))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        name = item.path.stem
        item.add_marker(pytest.mark.xdist_group("together" if name in TOGETHER else name))


@pytest.fixture(scope="session")
def client():
    return docker.from_env(timeout=600)


@pytest.fixture(scope="session")
def specs(tmp_path_factory, tool):
    """What `init` writes, and the other ready specs, with three of the cases. Beam search parts at the last two."""
    folder = tmp_path_factory.mktemp("ready") / "specs"
    tool.call("init", folder, "--embedded")
    for name in ("transformers-history.yaml", "vllm-beam-search.yaml", "own_engine.py"):
        shutil.copy(SPECS / name, folder)
    cases = folder / "ticket-router/cases.jsonl"
    lines = cases.read_text().splitlines()
    cases.write_text("\n".join([lines[0], lines[10], lines[11]]))
    # Starting engines takes most of CI's time, so each fault and each check is shown in one place.
    ladder = "checks: [tokens, base, adapter, greedy, generation]\n"
    for name, more in {"transformers-history.yaml": ladder, "vllm-beam-search.yaml": ""}.items():
        (folder / name).write_text((folder / name).read_text() + more + "stress: none\n")
    adapters.saved_after_compile(folder / "compiled")
    adapters.with_dora(folder / "dora")
    return folder


@pytest.fixture(scope="session")
def smollm2():
    """For the tests that need its own weights or tokenizer. All others use the embedded model."""
    try:
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
    except Exception as error:  # The hub's client raises its own errors, and those of its HTTP library.
        pytest.skip(f"The hub doesn't give SmolLM2: {error}")


@pytest.fixture(scope="session")
def cache():
    return Path(os.environ[CACHE_VARIABLE])


@pytest.fixture(scope="session")
def tool(cache):
    return Tool(cache)


@pytest.fixture(scope="session")
def with_peft(tool):
    return functools.partial(awkward.with_peft, env=tool.env)


@pytest.fixture(scope="session")
def made(tmp_path_factory, with_peft):
    """Small models, with adapters that peft saved for them."""
    with_peft(awkward.MAKER, folder := tmp_path_factory.mktemp("made"))
    return folder


@pytest.fixture(scope="session")
def job(request, tmp_path_factory, tool):
    """Runs a command on the CPU, and returns its JSON."""

    def call(*arguments, runtime="venv"):
        if runtime == "docker":
            request.getfixturevalue("tidy_docker")
        out = tmp_path_factory.mktemp("out")
        done = tool.call(*arguments, "--out", out, "--json", "--device=cpu", f"--runtime={runtime}")
        found = json.loads(done.stdout) | {"stderr": done.stderr}
        keys = ("package", "from", "to", "change", "check", "adapter", "exact")
        steps = [tuple(boundary[key] for key in keys) for boundary in found["boundaries"]]
        causes = [boundary["cause"]["kind"] for boundary in found["boundaries"]]
        markdown = (out / "matrix.md").read_text("utf-8")
        return found | {"steps": steps, "causes": causes, "markdown": markdown, "out": out}

    return call


@pytest.fixture(scope="session")
def tidy_docker(client):
    """Removes the images that the tests have built, and fails if they have left a container."""

    def images():
        return [tag for image in client.images.list("lora-parity") for tag in image.tags]

    before = images()
    containers_before = client.containers.list(all=True)
    yield
    left = [container for container in client.containers.list(all=True) if container not in containers_before]
    for tag in images():
        if tag not in before:
            client.images.remove(tag)
    assert left == []


@pytest.fixture(scope="session")
def default_spec(specs):
    """The starter spec's first vLLM releases, with awkward adapters too, and a tokenizer that names GPT-2's class."""
    spec = yaml.safe_load((specs / "matrix.yaml").read_text())
    spec["tokenizer"] = "./named-gpt2"
    config = shutil.copytree(specs / "embedded/model", specs / "named-gpt2") / "tokenizer_config.json"
    config.write_text(config.read_text().replace("PreTrainedTokenizerFast", "GPT2Tokenizer"))
    spec["adapters"] |= {"dora": "./dora", "compiled": "./compiled"}
    # These have the reference's torch.
    spec["matrix"] = [{"engine": "vllm", "packages": {"vllm": ["0.31.0", "0.32.0"]}}]
    spec["checks"] = ["tokens", "base", "adapter", "greedy", "text", "task"]
    spec["generation"] = {"max_new_tokens": 4}
    (specs / "vllm.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    return specs / "vllm.yaml"


@pytest.fixture(scope="session")
def built(tool, default_spec):
    """What `build` prints for that spec."""
    return tool.json("build", default_spec, *ON_THE_CPU)


@pytest.fixture(scope="session")
def default(job, default_spec, built):
    """The results of that spec, from nothing but what `build` has made."""
    return job("run", default_spec, "--offline")


@pytest.fixture(scope="session")
def vllm_repro(tool, default, specs, tmp_path_factory):
    """The repro of vLLM 0.31.0's fault, after it has run: its folder, its variables, and how its script ended."""
    folder = tmp_path_factory.mktemp("vllm") / "repro"
    tool.call("repro", default["out"], "vllm-0.31.0-alpha", "--out", folder)
    variables = {"MODEL": str(specs / "embedded/model"), "TOKENIZER": str(specs / "named-gpt2")}
    return {"folder": folder, "variables": variables, "ending": tool.run_repro(folder, **variables)}


@pytest.fixture(scope="session")
def history_spec(specs):
    """Releases of transformers from the oldest that is supported on, with the embedded model."""
    spec = yaml.safe_load((specs / "transformers-history.yaml").read_text())
    spec |= {"model": "./embedded/model", "adapters": {"router": "./embedded/adapter"}}
    spec["matrix"][0]["packages"]["transformers"] = ["4.31.0", "4.32.1", "4.33.0"]
    (specs / "history.yaml").write_text(yaml.safe_dump(spec))
    return specs / "history.yaml"
