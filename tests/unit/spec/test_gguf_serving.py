"""A Modelfile, llama-server's command and GGUF files, as a spec's entry takes them."""

import pytest

from lora_parity.core.errors import InputError
from lora_parity.core.events import LogListener
from lora_parity.models.fetch import Sources
from lora_parity.runner.subject import Subject
from lora_parity.runner.subjects.gguf import with_gguf_exports
from lora_parity.spec.gguf.entries import read_gguf_serve
from lora_parity.spec.load import load_spec
from support import gguf_files, serving

MODELFILE = '''# Made by hand
from ./model.gguf
ADAPTER "adapter.gguf"

TEMPLATE """{{ .Prompt }}
FROM here on it is text
"""
parameter stop "<|end|>"
MESSAGE user Hi
'''


@pytest.fixture
def read(tmp_path):
    gguf_files.written(tmp_path / "model.gguf")
    gguf_files.written(tmp_path / "adapter.gguf", kind="adapter")
    return lambda text: read_gguf_serve(text, tmp_path, "--serve")


@pytest.fixture
def load(tmp_path, read):
    serving.write_model(tmp_path / "model")
    serving.write_adapter(tmp_path / "adapter")
    (tmp_path / "cases.txt").write_text("Hello")

    def call(entry):
        head = "model: ./model\nadapters: {router: ./adapter}\ncases: cases.txt\n"
        (tmp_path / "matrix.yaml").write_text(f"{head}matrix: [{entry}]")
        return load_spec(tmp_path / "matrix.yaml").matrix[0]

    return call


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("router", "@router"), ("Modelfile", "ollama create router")])
def test_a_modelfile_gives_its_files_and_keeps_all_else_as_written(read, tmp_path, encoding, name, text):
    (tmp_path / name).write_text(MODELFILE, encoding)
    served = read(text)
    assert (served.engine, served.serve) == ("ollama", f"@{tmp_path / name}")
    assert (served.deployment.model.path, served.adapter.path) == (tmp_path / "model.gguf", tmp_path / "adapter.gguf")
    assert [instruction.text for instruction in served.deployment.settings.instructions] == [
        'TEMPLATE """{{ .Prompt }}\nFROM here on it is text\n"""',
        'PARAMETER stop "<|end|>"',
        "MESSAGE user Hi",
    ]


def test_the_line_ends_of_windows_stay_in_a_template_since_ollama_would_get_them_too(read, tmp_path):
    (tmp_path / "Modelfile").write_bytes(MODELFILE.replace("\n", "\r\n").encode())
    template, stop, _ = read("@Modelfile").deployment.settings.instructions
    assert (template.value, stop.value) == ('"""{{ .Prompt }}\r\nFROM here on it is text\r\n"""', '"<|end|>"')


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("FROM llama3.2:1b", 1, "`ollama show --modelfile llama3.2:1b`"),
        ("FROM ./modle.gguf", 1, "Did you mean `model.gguf`?"),
        ('FROM model.gguf\n\nTEMPLATE """a\nb', 3, "never closed"),
        ("FROM model.gguf\nPARAMETR stop a", 2, "PARAMETER"),
        ("FROM model.gguf\nSYSTEM", 2, "has no value"),
        ("FROM model.gguf\nADAPTER adapter.gguf\nADAPTER adapter.gguf", 3, "second ADAPTER"),
        ("SYSTEM Hi", 1, "has no FROM"),
        ("FROM Modelfile", 1, "no GGUF file"),
    ],
)
def test_a_mistake_in_a_modelfile_is_told_with_its_line(read, tmp_path, text, line, cause):
    (tmp_path / "Modelfile").write_text(text)
    with pytest.raises(InputError) as raised:
        read("@Modelfile")
    assert f"Modelfile:{line}: " in str(raised.value) and cause in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "llama-server -m model.gguf --lora adapter.gguf -c 512 -ctk q8_0",
        "./build/bin/llama-server --ctx_size 512 --cache-type-k q8_0 \\\n --model ./model.gguf --lora ./adapter.gguf",
        "LLAMA_ARG_CTX_SIZE=512 LLAMA_ARG_MODEL=model.gguf llama-server -ctk q8_0 --lora-scaled adapter.gguf:1",
        "docker run -v $PWD:/m ghcr.io/ggml-org/llama.cpp:server-cuda -m /m/model.gguf --lora /m/adapter.gguf -c 512 "
        "-ctk q8_0",
    ],
)
def test_any_spelling_of_a_command_serves_the_same_and_reads_back(read, tmp_path, text):
    for served in (read(text), read_gguf_serve(read(text).serve, tmp_path.parent, "elsewhere")):
        flags = [(flag.name, *flag.values) for flag in served.deployment.settings.flags]
        assert flags == [("ctx-size", "512"), ("cache-type-k", "q8_0")]
        assert (served.deployment.model.path, served.adapter.path) == (
            tmp_path / "model.gguf",
            tmp_path / "adapter.gguf",
        )


def test_only_listed_flags_are_run_and_a_key_is_kept_nowhere(read):
    served = read("llama-server -m model.gguf -n -1 --host 0.0.0.0 --api-key hunter2 --slot-save-path /x -ngl 9 --new")
    assert [flag.text for flag in served.deployment.settings.flags] == ["-n -1"]
    assert served.deployment.not_measured == ("--slot-save-path /x", "-ngl 9", "--new")
    assert "hunter2" not in repr(served)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("llama-server -hf me/model", "fetches no GGUF file"),
        ("llama-server --port 80", "names no model"),
        ("llama-server model.gguf", "no word before its flags"),
        ("llama-server --model=model.gguf", "takes no `=`"),
        ("llama-server -m model.gguf --lora adapter.gguf --lora adapter.gguf", "only one"),
        ("llama-server -m model.gguf --lora-scaled adapter.gguf", "a file and a number"),
        ("llama-server -m model.gguf -c $NOT_SET_ANYWHERE", "not set"),
        ("llama-server -m model.gguf --chat-template-file t.jinja", "no file `t.jinja`"),
        ("docker run ghcr.io/ggml-org/llama.cpp:server -m /m/model.gguf", "only in the container"),
        ("@model.gguf", "Give it as --export"),
        ("ollama run llama3", "for Ollama `@Modelfile`"),
        ("ollama create a -q q8_0", "--quantization"),
    ],
)
def test_a_command_that_cannot_be_judged_is_refused_with_advice(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_a_split_model_needs_its_first_part_named_and_all_parts_there(read, tmp_path):
    for number in (1, 2):
        gguf_files.written(tmp_path / f"m-0000{number}-of-00003.gguf")
    with pytest.raises(InputError, match="a later part"):
        read("llama-server -m m-00002-of-00003.gguf")
    with pytest.raises(InputError, match=r"m-00003-of-00003\.gguf is missing"):
        read("llama-server -m m-00001-of-00003.gguf")


def test_a_model_that_is_served_without_an_adapter_is_taken_to_be_merged(load):
    for text in (
        "{serve: llama-server -m model.gguf}",
        "{engine: llama.cpp, adapters: {router: {merged: model.gguf}}}",
    ):
        entry = load(text)
        assert (entry.entry.engine, entry.subject.adapters) == (["llama.cpp"], {})
        assert (entry.gguf.model, entry.gguf.merged["router"].text) == (None, "model.gguf")


def test_exported_files_stand_beside_the_trainers_and_only_then_is_nothing_arranged(load):
    entry = load("{engine: ollama, model: model.gguf, adapters: {router: adapter.gguf}}")
    assert (entry.subject.model.text, entry.subject.adapters["router"].text) == ("./model", "./adapter")
    assert [export.text for export in entry.gguf.exports] == ["model.gguf", "adapter.gguf"]
    assert load("{engine: ollama, plain: true}").is_users_server
    assert not load("{engine: ollama}").is_users_server


@pytest.mark.parametrize(
    ("entry", "executor", "cause"),
    [
        ("{engine: ollama, model: model.gguf}", "ray", "not sent to other machines"),
        ("{engine: ollama, model: adapter.gguf}", "local", "is an adapter, and no whole model"),
        ("{serve: llama-server -m model.gguf --lora model.gguf}", "local", "is a whole model, and no adapter"),
        ("{serve: llama-server -m q8.gguf, settings: {quantization: q4_0}}", "local", "quantised to q8_0 already"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_and_never_replaced(load, tmp_path, cache, entry, executor, cause):
    gguf_files.written(tmp_path / "q8.gguf", tensor_type="Q8_0")
    load(entry)
    spec = load_spec(tmp_path / "matrix.yaml", executor=executor)
    sources = Sources(cache, LogListener())
    model = sources.get(spec.subject.model, "model")
    with pytest.raises(InputError, match=cause):
        with_gguf_exports(Subject(model, model, {}), spec.matrix[0], sources, spec)


@pytest.mark.parametrize("entry", ["{engine: vllm, model: model.gguf}", "{engine: hf, plain: true}"])
def test_another_engine_takes_neither(load, entry):
    with pytest.raises(InputError, match=r"engine is llama\.cpp or ollama"):
        load(entry)
