"""A command that a report prints gives a real shell the words that were measured."""

import subprocess

import pytest

from lora_parity.reports.commands import flag_text, shell_text

HOME = "/home/a user"


def in_a_shell(line, folder):
    environment = {"HOME": HOME, "PATH": "/usr/bin:/bin"}
    return subprocess.run(["sh", "-c", line], cwd=folder, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("word", "received"),
    [
        ("", ""),
        ("a=", "a="),
        ("it's $(id); *", "it's $(id); *"),
        ("{{ a ~ b }}\n", "{{ a ~ b }}\n"),
        ("backup~/x", "backup~/x"),
        ("~other/x", "~other/x"),
        ("~", HOME),
        ("~/adapter", f"{HOME}/adapter"),
        ("~/my adapter", f"{HOME}/my adapter"),
        ("router=~/my adapter", f"router={HOME}/my adapter"),
        ("--tokenizer=~/adapter", f"--tokenizer={HOME}/adapter"),
        ('{"name": "a", "path": "~/adapter"}', f'{{"name": "a", "path": "{HOME}/adapter"}}'),
    ],
)
def test_a_shell_gets_each_word_back(word, received, tmp_path):
    assert in_a_shell(shell_text(["printf", "[%s]", word]), tmp_path).stdout == f"[{received}]"


def test_a_variable_before_the_program_is_still_set(tmp_path):
    assert in_a_shell(shell_text(["NAME=a b", "printenv", "NAME"]), tmp_path).stdout == "a b\n"


@pytest.mark.parametrize("words", [["--api-key", "<secret>"], ["--api-key=<secret>", "--port", "1"]])
def test_a_pasted_command_fails_at_a_secret(words, tmp_path):
    finished = in_a_shell(shell_text(["echo", *words]), tmp_path)
    assert (finished.returncode != 0, finished.stdout, list(tmp_path.iterdir())) == (True, "", [])


@pytest.mark.parametrize(
    ("flag", "value", "text"),
    [
        ("--enforce-eager", None, "--enforce-eager"),
        ("--max-lora-rank", "32", "--max-lora-rank 32"),
        ("--lora-target-modules", "q_proj v_proj", "--lora-target-modules q_proj v_proj"),
        ("--tokenizer", "~/adapter", "--tokenizer ~/adapter"),
        ("--tokenizer", "./my adapter", "--tokenizer './my adapter'"),
        ("--hf-overrides", '{"a": 1}', "--hf-overrides '{\"a\": 1}'"),
        ("VLLM_USE_V1", "0", "VLLM_USE_V1=0"),
    ],
)
def test_a_flag_is_written_as_it_is_typed(flag, value, text):
    assert flag_text({"flag": flag, "value": value, "kind": "option"}) == text
