"""A command's flags, what they name on this machine, and which of them a run is given."""

import shlex

import pytest

from lora_parity.core.errors import InputError
from lora_parity.spec.commands.reading import command_text, read_command
from lora_parity.spec.load import load_spec
from lora_parity.spec.locations import Location
from lora_parity.spec.serving.command import ServerCommand
from lora_parity.spec.serving.deployment import find_deployment
from lora_parity.spec.serving.trimming import trim
from support import serving
from support.serving import SGLANG, VLLM


@pytest.fixture
def parse(tmp_path):
    return lambda text: ServerCommand.parse(read_command(text, tmp_path, "--serve"), "--serve")


@pytest.fixture
def load(tmp_path):
    """Gives a function that returns the entry with a command, from a spec whose third line has it."""
    serving.write_model(tmp_path / "model")
    serving.write_adapter(tmp_path / "adapter")
    (tmp_path / "cases.txt").write_text("Hello")

    def call(command, more=""):
        head = "{model: ./model, adapters: {router: ./adapter},\n cases: cases.txt, matrix: [\n"
        (tmp_path / "matrix.yaml").write_text(f"{head}{{serve: {command!r}, {more}}}]}}")
        return load_spec(tmp_path / "matrix.yaml").matrix[0]

    return call


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve m --enable-lora -tp 2",
        "vllm serve --enable-lora m --tensor_parallel_size=2",
        "vllm serve --tensor-parallel 2 m",
        "python -m vllm.entrypoints.openai.api_server --model m -tp 4 --tensor-parallel-size 2",
    ],
)
def test_any_spelling_gives_the_same_model_and_flag_and_is_kept(parse, text):
    command = parse(text)
    assert (command.model, command.value("tensor-parallel-size")) == ("m", "2")
    assert sorted(command.words) == sorted(text.split())


def test_adapters_in_each_form(parse):
    command = parse("""vllm serve m --lora-modules a=./x '{"name": "b", "path": "/y", "is_3d_lora_weight": true}'""")
    assert [(adapter.name, adapter.path) for adapter in command.adapters] == [("a", "./x"), ("b", "/y")]
    assert command.listing("b", "/z") == '{"name": "b", "path": "/z", "is_3d_lora_weight": true}'
    assert command.listing("a", "/a,b") == '{"name": "a", "path": "/a,b"}'


def test_json_in_one_value_or_key_by_key(parse):
    command = parse("""vllm serve m --override-generation-config '{"a": 1}' --override-generation-config.b 0.5""")
    assert command.mapping("override-generation-config") == {"a": 1, "b": 0.5}


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve m --api-key hunter2",
        "vllm serve m --api_key=hunter2",
        "vllm serve m --api-key first hunter2",
        "vllm serve m --api-k abc$hunter2",
        "vllm serve m --hf-token hunter2",
        "vllm serve m --otlp-traces-endpoint http://me:hunter2@127.0.0.1",
        """vllm serve m --kv-transfer-config '{"secret_access_key": "hunter2"}'""",
        "vllm serve m --model-loader-extra-config.aws_secret_access_key hunter2",
        """vllm serve m --watermark-config '{"more": [{"key": "hunter2"}]}'""",
        "HF_TOKEN=hunter2 VLLM_API_KEY=hunter2 ANYTHING=hunter2 vllm serve m",
        "docker run -e HUGGING_FACE_HUB_TOKEN=hunter2 vllm/vllm-openai --model m",
        "sglang serve --model-path m --admin-api-key hunter2",
    ],
)
def test_no_key_is_kept(parse, text):
    command = parse(text)
    assert "hunter2" not in repr(command)
    assert parse(command_text(command.written)).words == command.words


def test_the_engine_and_the_files_follow_from_the_command(load, tmp_path):
    loaded = load(f"{SGLANG} --tokenizer-path ./model --api-key hunter2")
    assert (loaded.entry.engine, loaded.subject.tokenizer.folder) == (["sglang-server"], tmp_path / "model")
    assert loaded.entry.serve == f"{SGLANG} --tokenizer-path ./model --api-key '<secret>'"
    assert loaded.deployment.asked_name("router") == "./model:a"


def test_other_files_under_the_adapters_name_are_what_is_served(load, tmp_path):
    serving.write_adapter(tmp_path / "older")
    assert load(VLLM.replace("./adapter", "./older")).subject.adapters["router"].folder == tmp_path / "older"


def test_another_model_with_no_adapter_is_taken_for_a_merge(load, tmp_path):
    serving.write_model(tmp_path / "export")
    subject = load("vllm serve ./export").subject
    assert (subject.model.text, subject.adapters, subject.merged["router"].text) == ("./model", {}, "./export")


@pytest.mark.parametrize(
    ("command", "more", "message"),
    [
        (VLLM.replace("./adapter", "./adaptr"), "", "there is no folder `./adaptr`. Did you mean `adapter`?"),
        (f"{VLLM} --chat-template ./none.jinja", "", "there is no file `none.jinja`"),
        (f"{VLLM} --chat-template $NOT_SET_ANYWHERE", "", "has a variable that is not set"),
        ("docker run vllm/vllm-openai --model /m --chat-template /t.jinja", "", "is only in the container"),
        ("vllm serve ./model --enable-lora --lora-modules x=/x y=/y", "", "has the adapters x and y. Say which"),
        (f"{VLLM} --max-lora-rank $NOT_SET_ANYWHERE", "", "has the variable NOT_SET_ANYWHERE, which is not set"),
        (f"{VLLM} --dtype bf16", "", "the server would refuse this --dtype"),
        (f"{VLLM} --hf-config-path org/model", "", "this tool reads --hf-config-path only from a folder"),
        ("vllm serve --enable-lora", "", "the command names no model"),
        (f"{VLLM} --trust-remote-code", "", "the spec needs `trust_remote_code: true`"),
        (VLLM, "engine: sglang", "`serve` starts vllm"),
        (VLLM, "tokenizer: ./model", "`tokenizer` can't go with `serve`"),
    ],
)
def test_a_mistake_is_told_with_its_line(load, command, more, message):
    with pytest.raises(InputError, match=r"matrix\.yaml:3") as raised:
        load(command, more)
    assert message in str(raised.value)


def trimmed(load, command, device="cpu", gpus=0, dtype="float32"):
    run = trim(load(command).deployment, device, gpus, dtype, set_by_tool=["VLLM_WORKER_MULTIPROC_METHOD"])
    return shlex.join(word for flag in run.flags for word in flag.words), list(run.not_measured), run.variables


@pytest.mark.parametrize(
    "flags",
    ["--host 0.0.0.0 --port 80", "--uds /s", "--api-key k", "--ssl-keyfile k", "-tp 1", "--dtype auto", "--hos ::"],
)
def test_flags_that_no_answer_depends_on_are_left_out_without_a_word(load, flags):
    assert trimmed(load, f"{VLLM} {flags}") == ("--enable-lora", [], {})


@pytest.mark.parametrize(
    "flag",
    [
        "--tensor-parallel-size 2",
        "--quantization fp8",
        "--gpu-memory-utilization 0.9",
        "--dtype bfloat16",
        "--otlp-traces-endpoint 127.0.0.1:1",
        "--middleware my.code",
        "--speculative-config x",
        "--delete-ckpt-after-loading",
        "--log-requests-target /var/log/requests",
        "--code-revision abc",
        "-dpa 127.0.0.2",
        "--seed '${NOT_SET_ANYWHERE}'",
    ],
)
def test_what_this_machine_cannot_do_is_listed(load, flag):
    assert trimmed(load, f"{VLLM} {flag.replace(chr(39), '')}") == ("--enable-lora", [flag], {})


def test_gpus_are_used_as_far_as_there_are_enough(load):
    command = f"{VLLM} -tp 2 --quantization fp8"
    assert trimmed(load, command, "cuda", gpus=2)[:2] == ("--enable-lora -tp 2 --quantization fp8", [])
    assert trimmed(load, command, "cuda", gpus=1)[:2] == ("--enable-lora --quantization fp8", ["-tp 2"])


def test_flags_that_depend_on_one_that_is_left_out_go_with_it(load):
    for flags in (["-tp 4", "-dcp 2", "--enable-eplb"], ["--tool-parser-plugin p.py", "--tool-call-parser mine"]):
        assert trimmed(load, f"{VLLM} {' '.join(flags)}", "cuda", gpus=1)[:2] == ("--enable-lora", flags)


def test_a_tokenizers_revision_counts_without_a_tokenizer_of_its_own(load):
    subject = load("vllm serve org/m --tokenizer-revision v1 --enable-lora --lora-modules a=./adapter").subject
    assert (subject.model.text, subject.tokenizer.text) == ("org/m", "org/m@v1")


def test_an_adapters_revision_that_no_command_can_name_is_listed(parse):
    adapters = {"a": Location("org/a@v2", "")}
    command = parse("vllm serve org/m --enable-lora --lora-modules a=org/a")
    deployment = find_deployment(command, "", Location("org/m", ""), adapters, {})
    assert trim(deployment, "cpu", 0, "float32", ()).not_measured == ("org/a, for which org/a@v2 stood in",)


def test_other_adapters_and_paths_that_are_not_here_are_listed(load):
    command = "vllm serve /models/m --enable-lora --lora-modules router=./adapter other=/x"
    assert trimmed(load, command)[1] == ["--lora-modules other=/x", "/models/m, for which ./model stood in"]


def test_only_variables_that_keep_the_server_on_this_machine_are_set(load):
    variables = "VLLM_USE_V1=0 VLLM_HOST_IP=0.0.0.0 VLLM_PLUGINS=p VLLM_WORKER_MULTIPROC_METHOD=fork NCCL_P2P_DISABLE=1"
    _, not_measured, to_set = trimmed(load, f"{variables} {VLLM}", "cuda", gpus=1)
    assert to_set == {"VLLM_USE_V1": "0"}
    assert not_measured == ["NCCL_P2P_DISABLE=1", "VLLM_PLUGINS=p", "VLLM_WORKER_MULTIPROC_METHOD=fork"]
