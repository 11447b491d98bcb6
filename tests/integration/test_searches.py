"""Searches over real releases, and over commits made from real peft source."""

import json
import shutil

import yaml

from integration.tool import ON_THE_CPU
from support.repository import Repository

HEAD = "model: %s\ncases: cases.jsonl\n"
#: It makes a project of the files in peft's wheel.
PEFT_PROJECT = """
[project]
name = "peft"
version = "0.4.0"
dependencies = ["numpy", "packaging", "psutil", "pyyaml", "torch", "transformers", "accelerate", "safetensors"]
"""


def test_bisect_finds_the_release_that_began_to_read_rope_theta(job, history_spec):
    search = job("bisect", history_spec, "--package=transformers", "--good=4.33.0", "--bad=4.31.0")
    assert search["steps"] == [("transformers", "4.32.1", "4.33.0", "fixes", "base", "router", True)]
    assert (search["causes"], search["search"]["pin"]) == (["position"], ["transformers==4.33.0"])


def test_isolate_blames_transformers_and_clears_accelerate(job, history_spec, tmp_path):
    (tmp_path / "good.txt").write_text("transformers==4.33.0\naccelerate==0.20.3\n")
    (tmp_path / "bad.txt").write_text("transformers==4.32.1\naccelerate==0.21.0\n")
    search = job("isolate", history_spec, "--good", tmp_path / "good.txt", "--bad", tmp_path / "bad.txt")
    assert search["culprits"] == [{"package": "transformers", "from": "4.33.0", "to": "4.32.1"}]
    verdicts = {change["package"]: change["verdict"] for change in search["search"]["changes"]}
    assert (verdicts["transformers"], verdicts["accelerate"]) == ("culprit", "cleared")
    assert search["steps"] == [("transformers", "4.32.1", "4.33.0", "fixes", "base", "router", True)]


def test_watch_adds_the_releases_that_a_site_lacks_and_announces_a_fix(tool, history_spec, tmp_path):
    def watch(releases):
        spec = yaml.safe_load(history_spec.read_text())
        spec["matrix"][0]["packages"]["transformers"] = releases
        (watched := history_spec.with_name("watched.yaml")).write_text(json.dumps(spec))
        return tool.json("watch", watched, "--out", tmp_path / "site", *ON_THE_CPU)

    assert (len(watch(">=4.31,<4.33")["measured"]), watch(">=4.31,<4.33")["measured"]) == (2, [])
    watched = watch(["4.31.0", "4.32.1", "4.33.0"])
    assert len(watched["measured"]) == 1
    assert [news["title"] for news in watched["news"]] == [
        "Adapter router was fixed between transformers 4.32.1 and 4.33.0"
    ]


def test_a_tokenizer_change_is_found_without_torch(smollm2, job, tmp_path):
    (tmp_path / "cases.jsonl").write_text(r'{"prompt": "Steps:\n\n1. Open the box\n\n2. Plug it in"}')
    (tmp_path / "spec.yaml").write_text(HEAD % "HuggingFaceTB/SmolLM2-135M-Instruct" + "matrix: [{engine: hf}]")
    found = job("bisect", tmp_path / "spec.yaml", "--package=transformers", "--good=5.0.0", "--bad=5.27.1")
    assert found["steps"] == [("transformers", "5.2.0", "5.3.0", "breaks", "tokens", None, True)]
    assert found["causes"] == ["tokenizer"]
    cells = {cell["label"]: cell for cell in found["cells"]}
    unlike = [cells[f"transformers {v}"]["checks"]["tokens"]["unlike_tokenizer_file"] for v in ("5.2.0", "5.3.0")]
    assert unlike == [[], ["case-1"]]
    assert all("torch" not in cell["packages"] for cell in found["cells"])


def test_the_commit_that_planted_a_fault_in_peft(job, tool, specs, tmp_path):
    tool.uv("pip", "install", "--no-deps", "--link-mode=copy", "--target", tmp_path / "wheel", "peft==0.4.0")
    peft = Repository(tmp_path / "peft")
    shutil.copytree(tmp_path / "wheel/peft", peft.folder / "src/peft")
    (peft.folder / "pyproject.toml").write_text(PEFT_PROJECT)
    commits = [peft.commit("Release 0.4.0"), peft.commit("Add notes", notes_md="1")]
    layer = peft.folder / "src/peft/tuners/lora.py"
    source = layer.read_text()
    layer.write_text(source.replace("= lora_alpha / r", "= lora_alpha / r**0.5"))
    assert layer.read_text() != source
    commits += [peft.commit("Scale by the root of the rank"), peft.commit("Edit the notes", notes_md="2")]
    shutil.copy(specs / "ticket-router/cases.jsonl", tmp_path)
    (tmp_path / "spec.yaml").write_text(f"""{HEAD % (specs / "embedded/model")}
adapters: {{router: {specs / "embedded/adapter"}}}
generation: {{max_new_tokens: 2}}
checks: [tokens, base, adapter, greedy]
matrix: [{{engine: hf, packages: {{torch: 2.1.2, transformers: 4.35.2, accelerate: 0.20.3}}}}]
""")
    found = job(
        "bisect", tmp_path / "spec.yaml", "--package=peft", "--repo", peft.folder, "--good=main~3", "--bad=main"
    )
    assert found["steps"] == [("peft", commits[1], commits[2], "breaks", "adapter", "router", True)]
    assert "by about 2.83, as if use_rslora were set" in found["boundaries"][0]["cause"]["text"]
    assert f'The commit is {commits[2]}, "Scale by the root of the rank"' in found["markdown"]
