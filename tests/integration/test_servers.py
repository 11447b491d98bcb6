"""The engines' own servers: those that the tool starts, and one that is running already."""

import pytest

import awkward
from integration import by_hand

MODEL = "model: ./embedded/model"


def test_a_servers_wrong_template_and_own_codes_second_bos_differ_at_tokens_alone(job, specs):
    (specs / "chat.jsonl").write_text('{"messages": [{"role": "user", "content": "Where is my charger?"}]}')
    (specs / "wrong.jinja").write_text("{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}{% endfor %}")
    doubled = "plain = Mine.tokenize\nMine.tokenize = lambda self, prompt: [1, *plain(self, prompt)]\n"
    (specs / "bos_twice.py").write_text((specs / "own_engine.py").read_text() + doubled)
    (specs / "others.yaml").write_text(f"""
{MODEL}
adapters: {{router: ./embedded/adapter}}
cases: chat.jsonl
generation: {{max_new_tokens: 2}}
checks: [tokens, base, adapter, greedy]
stress: none
reference:
  engine: hf
  packages: &stack {{torch: 2.13.0, transformers: 5.19.0, peft: 0.22.0}}
  settings: {{attention: eager}}
matrix:
  - {{engine: vllm-server, packages: {{vllm: 0.31.0}}, options: {{vllm-server: {{chat_template: ./wrong.jinja}}}}}}
  - {{engine: ./bos_twice.py, packages: *stack}}
""")
    _, *cells = job("run", specs / "others.yaml")["cells"]
    assert [cell["cause"]["kind"] for cell in cells] == ["template", "bos_doubled"]
    for cell in cells:
        assert [check["status"] for check in cell["checks"].values()] == ["differs", "agree", "agree", "agree"]


@pytest.fixture(scope="module")
def sglang_server(job, made):
    server = awkward.ENGINES["sglang"] | {"engine": "sglang-server"}
    return job("run", awkward.write_spec(made / "llama/model", ["rslora"], [server]), runtime="docker")


def test_sglangs_server_runs_in_docker_and_ignores_rslora(sglang_server):
    assert awkward.outcomes(sglang_server["cells"])["rslora"][1] == ("differs", "scaling_ignored")
    assert sglang_server["cells"][1]["checks"]["adapter"]["modules"]["wrong"] == ["q_proj", "v_proj"]


@pytest.mark.extra
def test_a_servers_repro_shows_the_fault(tool, sglang_server, made, tmp_path):
    tool.call("repro", sglang_server["out"], "--out", tmp_path / "repro")
    assert tool.run_repro(tmp_path / "repro", MODEL=made / "llama/model") == (1, "The fault shows.")
    assert (tmp_path / "repro/candidate.json").exists()


@pytest.fixture
def running_server(tool, default_spec, built, made, tmp_path):
    """The address of `vllm serve` 0.31.0 with two adapters."""
    adapters = made / "llama/adapters"
    command = ["vllm", "serve", made / "llama/model", "--served-model-name=base", "--api-key=secret", "--enable-lora"]
    command += ["--lora-modules", f"plain={adapters / 'plain'}", f"router-v2={adapters / 'alpha_pattern'}"]
    with by_hand.started(tool, default_spec, "vllm==0.31.0", command, tmp_path) as address:
        yield address


def test_a_running_server_is_asked_with_its_key_and_its_names_for_the_adapters(
    job, tool, made, running_server, monkeypatch
):
    monkeypatch.setitem(tool.env, "SERVER_KEY", "secret")
    entry = {
        "engine": "openai",
        "url": running_server,
        "api_key_variable": "SERVER_KEY",
        "served_as": {"alpha_pattern": "router-v2"},
        "dtype": "float32",
    }
    cells = job("run", awkward.write_spec(made / "llama/model", ["plain", "alpha_pattern"], [entry]))["cells"]
    plain, patterned = cells[2:]
    assert [check["status"] for check in plain["checks"].values()] == ["agree"] * 4
    assert (patterned["failed_checks"][0], patterned["cause"]["code"]) == ("adapter", "scaling_ignored")
    assert patterned["cause"]["fields"]["features"] == ["alpha_pattern"]
