"""What the files and a command show, as `check --quick` tells it. tests/integration holds real servers to the same."""

import json
import shlex
import shutil

import pytest

from lora_parity import api
from support import serving
from support.serving import BASE_TEMPLATE, OWN_TEMPLATE, SGLANG, TOKENS, VLLM, look


@pytest.fixture(autouse=True)
def adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    serving.write_model(tmp_path / "model")
    serving.write_adapter(tmp_path / "adapter")
    return tmp_path / "adapter"


def added(command, suggested):
    """Returns the words that a suggestion has after those of the command, which must stay."""
    words = shlex.split(command)
    assert suggested[: len(words)] == words
    assert look(shlex.join(suggested)) == ({}, None)
    return suggested[len(words) :]


@pytest.mark.parametrize("command", [VLLM, SGLANG])
def test_a_copy_of_the_models_tokenizer_is_no_problem(adapter, command):
    serving.write_tokenizer(adapter)
    assert look(command) == ({}, None)


@pytest.mark.parametrize(
    ("command", "flags"),
    [(VLLM, ["--chat-template", "./adapter/chat_template.jinja"]), (SGLANG, ["--tokenizer-path", "./adapter"])],
)
def test_an_unused_template_is_shown_with_both_texts(adapter, command, flags):
    serving.write_tokenizer(adapter, OWN_TEMPLATE)
    problems, suggested = look(command)
    fields = problems.pop("template_unused")
    assert (fields["trained"], fields["served"], problems) == ("### Hello\n###", "user: Hello\nassistant:", {})
    assert added(command, suggested) == flags


def test_a_template_that_was_saved_alone_counts(adapter):
    (adapter / "chat_template.jinja").write_text(OWN_TEMPLATE)
    assert added(SGLANG, look(SGLANG)[1]) == ["--chat-template", "./adapter/chat_template.jinja"]


def test_a_template_in_the_adapters_config_wins_over_the_models_file(adapter):
    (adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": OWN_TEMPLATE, "eos_token": "<end>"}))
    assert look(VLLM)[0]["template_unused"]["trained"] == "### Hello\n###"


def test_a_template_that_only_marks_the_answers_for_training_is_the_same(adapter):
    marked = BASE_TEMPLATE.replace("{{ m.content }}", "{% generation %}{{ m.content }}{%- endgeneration %}")
    serving.write_tokenizer(adapter, marked.replace("endgeneration %}\n", "endgeneration %}{{ '\\n' }}"))
    assert look(VLLM) == ({}, None)


def test_a_template_that_differs_only_after_a_system_message_is_found(adapter):
    serving.write_tokenizer(adapter, "{% if messages[0].role == 'system' %}!{% endif %}" + BASE_TEMPLATE)
    assert look(VLLM)[0]["template_unused"]["trained"].startswith("!system: Be brief.")


def test_a_template_cannot_reach_python(adapter, tmp_path):
    serving.write_tokenizer(adapter, "{{ cycler.__init__.__globals__.os.mkdir('escaped') }}")
    assert look(VLLM) == ({}, None)
    assert not (tmp_path / "escaped").exists()


def test_a_wrong_template_in_the_command_is_taken_away(tmp_path):
    (tmp_path / "old.jinja").write_text(OWN_TEMPLATE)
    problems, suggested = look(f"{VLLM} --chat-template old.jinja")
    assert (problems["template_unused"]["served"], suggested) == ("### Hello\n###", VLLM.split())


@pytest.mark.parametrize("command", [VLLM, SGLANG])
def test_the_trainers_options_for_the_template_must_reach_the_server(tmp_path, command):
    serving.write_tokenizer(tmp_path / "model", BASE_TEMPLATE + "{% if think is false %}<no>{% endif %}")
    problems, suggested = look(command, template_options={"think": False})
    assert problems["template_options"]["trained"] == "user: Hello\nassistant:<no>"
    assert suggested[-2:] == ["--default-chat-template-kwargs", '{"think": false}']
    assert look(shlex.join(suggested), template_options={"think": False}) == ({}, None)
    assert look(command, template_options={"think": False}, send_template_options=True) == ({}, None)
    assert look(command, template_options={"unread": 1}) == ({}, None)
    assert look(shlex.join(suggested))[1] == command.split()


def test_one_flag_mends_both_the_template_and_the_stop_token(adapter):
    serving.write_tokenizer(adapter, OWN_TEMPLATE, eos="<done>")
    problems, suggested = look(VLLM)
    assert list(problems) == ["stop_token_unknown", "template_unused"]
    assert [problems["stop_token_unknown"][side] for side in ("trained", "served", "stops")] == ["<done>", "<end>", [1]]
    assert added(VLLM, suggested) == ["--tokenizer", "./adapter"]


def test_a_stop_token_that_the_model_has_too_is_no_problem(adapter, tmp_path):
    serving.write_tokenizer(adapter, eos="<done>")
    serving.write_generation(tmp_path / "model", eos_token_id=[0, 1])
    assert look(VLLM) == ({}, None)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (VLLM, ["--generation-config", "./adapter"]),
        (SGLANG, ["--json-model-override-args", '{"eos_token_id": [0, 1]}']),
    ],
)
def test_a_stop_token_in_the_adapters_generation_config(adapter, command, flags):
    serving.write_generation(adapter, eos_token_id=1)
    assert added(command, look(command)[1]) == flags


def test_added_tokens_take_the_tokenizer_if_the_model_has_rows_for_them_and_else_no_flag(adapter):
    serving.write_tokenizer(adapter, tokens=[*TOKENS, "<plan>"])
    assert added(VLLM, look(VLLM)[1]) == ["--tokenizer", "./adapter"]
    serving.write_tokenizer(adapter, tokens=[*TOKENS, "<plan>", "</plan>"])
    problems, suggested = look(VLLM)
    assert (problems["added_tokens"]["trained"], suggested) == ("<plan> and </plan>", None)


def test_a_token_that_was_added_only_to_pad_is_no_problem(adapter):
    serving.write_tokenizer(adapter, tokens=[*TOKENS, "[PAD]"], pad="[PAD]")
    assert look(VLLM) == ({}, None)


@pytest.mark.parametrize(
    ("command", "rank", "limit"),
    [(VLLM, 16, None), (VLLM, 24, "32"), (f"{VLLM} --max_lora_rank=64", 64, None), (SGLANG, 200, None)],
)
def test_the_rank_is_held_to_the_servers_limit(adapter, command, rank, limit):
    serving.write_adapter(adapter, rank)
    suggested = look(command)[1]
    assert (suggested and added(command, suggested)) == (limit and ["--max-lora-rank", limit])


def test_a_limit_that_is_too_low_is_raised_in_its_place(adapter):
    serving.write_adapter(adapter, 24)
    assert look(f"{SGLANG} --max-lora-rank 8 --port 1")[1][-4:] == ["--max-lora-rank", "24", "--port", "1"]


def test_modules_that_a_flag_leaves_out():
    problems, suggested = look(f"{VLLM} --lora-target-modules qkv_proj")
    assert (problems["modules_left_out"]["ignored"], suggested[-2:]) == (["o_proj"], ["qkv_proj", "o_proj"])
    assert look(f"{SGLANG} --lora-target-modules all") == ({}, None)


def test_commands_that_vllm_would_not_serve_the_adapter_with(adapter):
    assert look(VLLM.replace(" --enable-lora", ""))[1][-1] == "--enable-lora"
    assert len(look(f"{VLLM} --lora-target-modules all")[0]["modules_left_out"]["ignored"]) == 4
    assert look(f"{VLLM} --max-lora-rank 24")[1][-2:] == ["--max-lora-rank", "8"]


def test_a_model_that_is_taken_to_hold_the_adapter_is_not_cleared(tmp_path):
    shutil.copytree(tmp_path / "model", tmp_path / "copy")
    known = api.check("./adapter", quick=True, serve="vllm serve ./copy")
    assert (known.has_finding, "./copy must have the adapter merged in" in known["doubts"][-1]) == (True, True)


def test_a_template_that_the_model_has_only_for_its_processor_is_the_servers(adapter, tmp_path):
    serving.write_tokenizer(adapter)
    serving.write_tokenizer(tmp_path / "model", template=None)
    assert look(VLLM)[0]["template_unused"]["served"] == "(no chat template)"
    (tmp_path / "model/chat_template.json").write_text(json.dumps({"chat_template": BASE_TEMPLATE}))
    assert look(VLLM) == ({}, None)


def test_the_head_is_a_doubt_since_only_later_releases_of_vllm_leave_it_out(adapter):
    serving.write_adapter(adapter, modules=["lm_head"])
    (server,) = api.check("./adapter", quick=True, serve=VLLM)["servers"]
    assert [doubt["fields"]["flag"] for doubt in server["doubts"]] == ["--enable-lora-embedding-modules"]


def test_defaults_for_sampling_are_those_saved_with_the_adapter(adapter, tmp_path):
    serving.write_generation(tmp_path / "model", do_sample=True, temperature=0.7, top_k=20)
    assert look(VLLM) == ({}, None)
    assert look(f"{VLLM} --generation-config vllm")[1] == VLLM.split()
    serving.write_generation(adapter, do_sample=True, temperature=0.2)
    problems, suggested = look(VLLM)
    assert [problems["sampling_default"][side] for side in ("trained", "served")] == [
        "temperature=0.2",
        "temperature=0.7, top_k=20",
    ]
    assert added(VLLM, suggested) == ["--override-generation-config", '{"temperature": 0.2, "top_k": -1}']
    assert look(SGLANG)[1] is None


@pytest.mark.parametrize(
    ("command", "asked", "right"),
    [(VLLM, "./model", "a"), (SGLANG, "a", "./model:a"), (f"{SGLANG} --served-model-name m", "m", "m:a")],
)
def test_a_name_that_gets_the_base_model(command, asked, right):
    assert look(command, served_as=asked)[0]["base_model_asked"]["value"] == right
    assert look(command, served_as=right) == ({}, None)


def test_a_command_without_the_adapter_gets_it():
    problems, suggested = look("vllm serve ./model")
    assert list(problems) == ["base_model_asked"]
    assert suggested[3:] == ["--enable-lora", "--lora-modules", "adapter=./adapter"]


def test_an_adapter_may_be_loaded_while_the_server_runs():
    assert look("VLLM_ALLOW_RUNTIME_LORA_UPDATING=True vllm serve ./model --enable-lora") == ({}, None)
    assert list(look("vllm serve ./model --enable-lora")[0]) == ["base_model_asked"]


def test_another_folder_as_the_model_is_a_doubt_until_it_is_measured(tmp_path):
    shutil.copytree(tmp_path / "model", tmp_path / "copy")
    known = api.check("./adapter", quick=True, serve=VLLM.replace("./model", "./copy"))
    assert [doubt["code"] for doubt in known["servers"][0]["doubts"]] == ["other_base_model"]
    assert known.has_finding


def test_paths_in_a_container_are_given_as_the_container_has_them(adapter, tmp_path):
    serving.write_tokenizer(adapter, OWN_TEMPLATE)
    for mount in (f"-v {adapter}:/lora/a", ""):
        command = f"docker run {mount} vllm/vllm-openai --model /m --enable-lora --lora-modules a=/lora/a"
        assert look(command)[1][-2:] == ["--chat-template", "/lora/a/chat_template.jinja"]


def test_without_a_command_each_plain_one_is_looked_at(adapter):
    serving.write_adapter(adapter, rank=64)
    known = api.check("./adapter", quick=True)
    assert [(server["engine"], len(server["problems"])) for server in known["servers"]] == [("vllm", 1), ("sglang", 0)]
    assert known.has_finding
