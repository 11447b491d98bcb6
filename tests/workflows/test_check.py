"""What `check` asks of a server, what it says, and how it looks for a remedy. The fake engine stands for the server."""

import json
import shutil
from textwrap import dedent

import pytest

from lora_parity import api
from support import serving
from support.serving import OWN_TEMPLATE, VLLM

pytestmark = pytest.mark.usefixtures("run_spec")
MEASURED = ("--engine=vllm==1.0.0", "--runtime=venv", "--device=cpu", "--out=out")


@pytest.fixture(autouse=True)
def adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    serving.write_model(tmp_path / "model")
    serving.write_adapter(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.fixture
def check(command):
    def call(*arguments):
        code, out, errors = command("check", "./adapter", *MEASURED, *arguments, "--json")
        assert code == 0, errors
        return json.loads(out)

    return call


def test_a_healthy_adapter_agrees_under_the_plain_command_with_no_needs(command, tmp_path):
    code, text, _ = command("check", "./adapter", *MEASURED, "--strict")
    assert (code, text.splitlines()[0][:62]) == (0, "Your server will answer as your trainer did: all 6 cases agree")
    assert f"  vllm serve {tmp_path}/model --enable-lora --lora-modules adapter=./adapter\n" in text
    stored = json.loads((tmp_path / "out/matrix.json").read_text())
    assert ("remedy" in stored, stored["cells"][1]["needs"]) == (False, [])
    assert all("messages" in json.loads(line) for line in (tmp_path / "out/check-cases.jsonl").open())


def test_the_server_gets_neither_the_trainers_tokenizer_nor_a_higher_rank_nor_the_address(check, adapter, cache):
    serving.write_adapter(adapter, rank=64)
    serving.write_tokenizer(adapter, OWN_TEMPLATE)
    matrix = check(f"--serve={VLLM} --host 0.0.0.0 --api-key hunter2 --seed 3 -tp 2")
    reference, server = matrix["cells"]
    assert (reference["sources"]["tokenizer"]["name"], server["sources"]["tokenizer"]["name"]) == (
        str(adapter),
        str(adapter.parent / "model"),
    )
    (log,) = cache.root.glob("logs/vllm-*")
    flags = ["--enable-lora", "--seed", "3", "--served-model-name", "./model", "--lora-modules", f"a={adapter}"]
    assert f"flags: {flags}" in log.read_text()
    assert server["not_measured"] == ["-tp 2"]
    assert [need["flag"] for need in server["needs"]] == ["--seed", "--tensor-parallel-size"]
    assert [file for file in adapter.parent.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()] == []


def test_a_stop_token_that_no_answer_reaches_is_not_cleared_and_its_remedy_is_run(check, command, adapter, tmp_path):
    serving.write_tokenizer(adapter, eos="<done>")
    matrix = check()
    cell, remedy = matrix["cells"][1], matrix["remedy"]
    assert (cell["status"], cell["cause"]["code"]) == ("inconclusive", "stop_token_unknown")
    assert (remedy["proved"], remedy["command"]) == (True, [*cell["command"], "--tokenizer", "./adapter"])
    assert remedy["added"] == [{"flag": "--tokenizer", "value": "./adapter", "kind": "stop_token"}]
    assert json.loads((tmp_path / "out/matrix.json").read_text())["remedy"] == remedy

    code, text, _ = command("check", "./adapter", *MEASURED, "--strict")
    assert code == 1
    assert text.splitlines()[:4] == [
        "Your server may not answer as your trainer did: "
        "the server doesn't stop at the token that ends the trainer's answers.",
        "  trained on   <done>",
        "  served       <end>",
        "  Seen here: the checks agree, but the files show a difference that these cases can't.",
    ]
    assert "Add `--tokenizer ./adapter`. With that, all 6 cases agree:" in text


def test_a_remedy_that_was_run_and_does_not_agree_is_not_proved(command, adapter):
    serving.write_tokenizer(adapter, eos="<done>")
    arguments = ["--engine=vllm==1.1.0", *MEASURED[1:], "--json"]
    remedy = json.loads(command("check", "./adapter", *arguments)[1])["remedy"]
    assert (remedy["proved"], remedy["command"][-2:]) == (False, ["--tokenizer", "./adapter"])
    assert remedy["reason"].startswith("With that, vllm-server 1.1.0 differs at `adapter`")


def test_run_lists_what_it_arranged_as_needs(run_spec, adapter):
    serving.write_adapter(adapter, rank=32)
    serving.write_tokenizer(adapter, OWN_TEMPLATE)
    shutil.copytree(adapter.parent / "model", adapter.parent / "my project/model", dirs_exist_ok=True)
    matrix = run_spec(
        dedent("""
        adapters: {a: ../adapter}
        checks: [tokens, adapter]
        stress: none
        matrix: [{engine: vllm, packages: {vllm: 1.0.0}, options: {vllm: {seed: 1}}}]
    """)
    )
    cell = matrix.cells[1]
    assert (cell.status, matrix.cells[0].command) == ("agree", [])
    assert [(need["flag"], need["kind"]) for need in cell.needs] == [
        ("--chat-template", "template"),
        ("--max-lora-rank", "rank_limit"),
        ("--seed", "option"),
    ]
    assert " ".join(cell.command).startswith("vllm serve ./model --enable-lora --lora-modules a=../adapter --chat")


def test_a_tokenizer_that_the_reference_could_not_be_given_keeps_run_from_agreeing(run_spec, adapter):
    serving.write_tokenizer(adapter, OWN_TEMPLATE)
    shutil.copytree(adapter.parent / "model", adapter.parent / "my project/model", dirs_exist_ok=True)
    matrix = run_spec(
        dedent("""
        adapters: {a: ../adapter, b: good}
        checks: [tokens, adapter]
        stress: none
        matrix: [{engine: vllm, packages: {vllm: 1.0.0}}]
    """)
    )
    assert [(cell.status, cell.cause and cell.cause.kind) for cell in matrix.cells[2:]] == [
        ("inconclusive", "template"),
        ("agree", None),
    ]


def test_fix_proves_with_the_command_that_it_prints(check, command, adapter):
    serving.write_adapter(adapter, rank=32)
    check(f"--serve={VLLM} --seed 3")
    code, text, errors = command("fix", "out/check.yaml", "--out=new")
    assert code == 0, errors
    assert (
        "It was proved with:\n  vllm serve ./model --enable-lora --lora-modules a=new --seed 3 --max-lora-rank 32"
        in text
    )


def test_an_adapter_on_the_hub_gets_the_verdict_that_its_folder_does(hub, command, adapter):
    serving.write_tokenizer(adapter, eos="<done>")
    hub.push("me/adapter", {file.name: file.read_bytes() for file in adapter.iterdir()})
    matrix = json.loads(command("check", "me/adapter", *MEASURED, "--json")[1])
    assert matrix["cells"][1]["cause"]["code"] == "stop_token_unknown"
    assert (matrix["remedy"]["proved"], matrix["remedy"]["command"][-2:]) == (True, ["--tokenizer", "me/adapter"])


def test_quick_and_strict_exit_with_1_on_a_finding(command, adapter):
    assert command("check", "./adapter", "--quick", "--strict")[0] == 0
    serving.write_adapter(adapter, rank=64)
    assert command("check", "./adapter", "--quick")[0] == 0
    assert command("check", "./adapter", "--quick", "--strict")[0] == 1


@pytest.mark.parametrize(
    "arguments",
    [
        *(["--quick", flag] for flag in ("--programs=x", "--cases=x", "--out=x")),
        *(["--quick", flag] for flag in ("--device=cpu", "--runtime=venv", "--miniature", "--url=http://127.0.0.1:1")),
        *(["--url=http://127.0.0.1:1", flag] for flag in (f"--serve={VLLM}", "--engine=vllm", "--python=x")),
        *([flag] for flag in ("--column=x", "--template=x", "--encoding=cp1252", "--api-key-variable=HOME")),
    ],
    ids=" ".join,
)
def test_an_option_that_would_have_no_effect_is_refused(command, tmp_path, arguments):
    code, _, errors = command("check", "./adapter", *arguments)
    assert (code, f"{arguments[-1].partition('=')[0]} would have no effect" in errors) == (2, True)
    assert not (tmp_path / "lora-parity-results").exists()


def test_a_key_in_the_place_of_its_variable_is_not_repeated(tmp_path):
    with pytest.raises(api.InputError, match="no variable of that name") as raised:
        api.check("./adapter", url="http://127.0.0.1:1", api_key_variable="hunter2")
    assert "hunter2" not in str(raised.value)


def test_check_reads_cases_as_its_flags_say(check, tmp_path):
    (tmp_path / "cases.csv").write_bytes("topic,n\ncafé,1\n".encode("cp1252"))
    check("--cases=cases.csv", "--encoding=cp1252", "--template=About {topic}?")
    assert "About café?" in json.dumps(
        json.loads((tmp_path / "out/evidence/cases.json").read_text()), ensure_ascii=False
    )


@pytest.mark.parametrize(
    ("text", "tokenizer", "note"),
    [
        ("adapters: {a: own}", "own", "the reference has the tokenizer saved in own"),
        ("adapters: {a: own, b: good}", "./model", "not all adapters share"),
        ("adapters: {a: own}\ntokenizer: model", "model", ""),
    ],
)
def test_the_reference_has_the_adapters_tokenizer_if_all_share_it(command, project, text, tokenizer, note):
    project.adapter("own")
    serving.write_tokenizer(project.folder / "own")
    spec = project.spec(f"{text}\nchecks: [tokens]\nreference: {{engine: hf}}")
    _, out, errors = command("run", spec, "--runtime=venv", "--json")
    assert (json.loads(out)["subject"]["tokenizer"]["name"], note in errors) == (tokenizer, True)


def test_a_repro_starts_the_server_with_the_commands_flags_unless_those_are_the_cause(command, adapter, tmp_path):
    arguments = ["--engine=vllm==1.1.0", *MEASURED[1:], f"--serve={VLLM} --seed 3 -tp 2 --port 1"]
    command("check", "./adapter", *arguments)
    assert api.repro("out", out="first")["limit"] is None
    script = (tmp_path / "first/candidate.py").read_text()
    assert "'--enable-lora', '--seed', '3', '--served-model-name', './model']" in script.replace('"', "'")
    compile(script, "candidate.py", "exec")

    command("check", "./adapter", *arguments, f"--serve={VLLM} --generation-config vllm")
    assert "its command has --generation-config" in api.repro("out", out="second")["limit"]


def test_bisect_goes_on_from_the_spec_of_a_command(check, command):
    check(f"--serve={VLLM} --seed 3")
    arguments = ["--package=vllm", "--good=1.0.0", "--bad=1.1.0", "--out=search", "--json"]
    search = json.loads(command("bisect", "out/check.yaml", *arguments)[1])
    (boundary,) = search["boundaries"]
    assert (boundary["from"], boundary["to"], boundary["check"]) == ("1.0.0", "1.1.0", "adapter")
    assert search["cells"][-1]["command"][-2:] == ["--seed", "3"]


@pytest.mark.parametrize(
    ("arguments", "swaps"),
    [
        ([], False),
        (["--swap"], True),
        ([f"--serve={VLLM}"], False),
        ([f"--serve=VLLM_ALLOW_RUNTIME_LORA_UPDATING=True {VLLM}"], True),
    ],
)
def test_swap_is_made_where_the_command_lets_adapters_be_loaded(check, arguments, swaps):
    assert ("swap" in check(*arguments)["subject"]["checks"]) == swaps


def test_swap_is_refused_where_it_could_not_be_made(command):
    code, _, errors = command("check", "./adapter", *MEASURED, f"--serve={VLLM}", "--swap")
    assert (code, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1" in errors) == (2, True)
    code, _, errors = command("check", "./adapter", "--quick", "--swap")
    assert (code, "--swap would have no effect" in errors) == (2, True)
