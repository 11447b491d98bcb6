"""Server commands that are typed, or kept in a shell script."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_parity.core.errors import InputError
from lora_parity.spec.commands.reading import command_text, read_command
from lora_parity.spec.commands.written import WrittenCommand
from support.commands import KEY, SAVED_AS, bare_environment, read, refusal  # noqa: F401

LORA = ("org/base", "--enable-lora", "--lora-modules", "sql=./adapter")


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve org/base --enable-lora --lora-modules sql=./adapter",
        "vllm serve org/base \\\n    --enable-lora \\\n    --lora-modules sql=./adapter\n",
        "\ufeffvllm serve org/base \\\r\n  --enable-lora \\  \r\n  --lora-modules sql=./adapter\r\n",
        "$ vllm serve org/base \\\n> --enable-lora \\\n> --lora-modules sql=./adapter",
        "vllm\xa0serve org/base --enable-lora --lora-modules 'sql=./adapter'  # for the demo",
        "nohup vllm serve org/base --enable-lora --lora-modules sql=./adapter > log 2>&1 &",
        "vllm serve org/base --enable-lora --lora-modules sql=./adapter 2>&1 | tee log",
        ". .venv/bin/activate && uv run --with vllm vllm serve org/base --enable-lora --lora-modules sql=./adapter",
        'M=org/base; srun --gres=gpu:1 vllm serve "$M" --enable-lora --lora-modules ${NAME:-sql}=./adapter',
        "bash -lc 'exec vllm serve org/base --enable-lora --lora-modules sql=./adapter'",
    ],
)
def test_one_command_in_many_spellings(text, tmp_path):
    assert read(text, tmp_path) == WrittenCommand(("vllm", "serve"), LORA, tmp_path)


@pytest.mark.parametrize(
    "program",
    [
        "/opt/venv/bin/vllm serve",
        "python -m vllm.entrypoints.openai.api_server",
        "python3.12 -u -m sglang.launch_server",
        "sglang serve",
    ],
)
def test_the_program_is_apart_from_its_arguments(program, tmp_path):
    command = read(f"{program} --model m", tmp_path)
    assert (command.program, command.arguments) == (tuple(program.split()), ("--model", "m"))


def test_only_the_variables_that_the_server_gets_are_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("BASE", "org/base")
    command = read("export A=1; B=2; C='3 4' env D=5 vllm serve $BASE", tmp_path)
    assert (command.arguments, command.variables) == (("org/base",), {"A": "1", "C": "3 4", "D": "5"})


def test_an_unset_variable_stays_unset_in_a_later_environment(tmp_path, monkeypatch):
    command = read("vllm serve m --lora-modules a=$RUN/last --chat-template '${literal}'", tmp_path)
    assert command.arguments == ("m", "--lora-modules", "a=${RUN}/last", "--chat-template", "${literal}")
    assert command.unset == {"RUN"}
    monkeypatch.setenv("RUN", "other")
    assert read_command(command_text(command), tmp_path, "--serve") == command


def test_a_key_or_an_address_need_not_be_known(tmp_path):
    command = read("HF_TOKEN=$(cat t) vllm serve m --api-key $(cat key) --port=$((8000 + 1))", tmp_path)
    assert command.arguments == ("m", "--api-key", "${API_KEY}", "--port=${PORT}")
    assert command.unset == {"HF_TOKEN", "API_KEY", "PORT"}


def test_a_default_is_not_assumed_after_a_file_that_is_not_here(tmp_path):
    assert read("source /nowhere/site.env; vllm serve ${BASE:-m}", tmp_path).unset == {"BASE"}


@pytest.mark.parametrize("start", ["[ -f .env ] && . ./.env", "if [ -f .env ]; then source .env; fi"])
def test_a_default_holds_where_an_optional_file_is_absent(start, tmp_path):
    assert read(start + "\nvllm serve ${BASE:-m}", tmp_path).arguments == ("m",)


def test_nothing_is_run(tmp_path):
    read(f"touch {tmp_path}/a; B=$(touch {tmp_path}/b); vllm serve m > {tmp_path}/c", tmp_path)
    assert list(tmp_path.iterdir()) == []


SCRIPT = """\
#!/usr/bin/env bash
#SBATCH --gres=gpu:1
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"
source ./settings.env
log() { echo "[$(date +%T)] $*" >&2; }
if ! command -v vllm >/dev/null; then
  log "it's not installed"; exit 1
fi
case "${1:-}" in -h|--help) echo usage; exit 0 ;; esac
cat <<END
vllm serve is starting (don't close this)
END
export VLLM_ALLOW_RUNTIME_LORA_UPDATING=True
ARGS=(
  --enable-lora  # needed
  --max-lora-rank "${RANK:-32}"
)
ARGS+=(--lora-modules "{\\"name\\": \\"sql\\", \\"path\\": \\"$PWD/café\\"}")
vllm serve "$BASE" \\
  "${ARGS[@]}" "$@" &
until curl -sf localhost:8000/health; do sleep 1; done
"""


@pytest.mark.parametrize("saved", SAVED_AS)
def test_a_script_as_people_save_it(saved, tmp_path):
    folder = tmp_path / "my deploy"
    folder.mkdir()
    (folder / "serve.sh").write_bytes(saved(SCRIPT))
    (folder / "settings.env").write_bytes(saved("BASE=org/base\n"))
    module = f'{{"name": "sql", "path": "{folder}/café"}}'
    arguments = ("org/base", "--enable-lora", "--max-lora-rank", "32", "--lora-modules", module)
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    assert read("@my deploy/serve.sh", tmp_path) == WrittenCommand(("vllm", "serve"), arguments, folder, variables)
    assert read("RANK=8 bash my\\ deploy/serve.sh -tp 2", tmp_path).arguments[3:] == ("8", *arguments[4:], "-tp", "2")


@pytest.mark.parametrize(
    "script",
    [
        """A='x  y'; vllm serve $A "$A" '$A' \\$A a"$A"b a${A}b""",
        """E=; vllm serve $E "$E" ${E:-d} ${E-d} ${E:+p} "${E+p}" ${U:+--flag "$U"}""",
        """T=t.jinja; vllm serve m ${T:+--chat-template "$T"} ${U:-a b} "${U:-a b}" ${U:-"a b"}""",
        """: "${R:=16}"; vllm serve $R ~/m a=~/b "~/c" --x=~/d""",
        """A=(a "b c"); A+=(d); N=(); vllm serve "${A[@]}" ${A[@]} "${A[*]}" "${A[1]}" "${N[@]}" $A""",
        """F="--a 1"; F+=" --b"; F="$F --c"; vllm serve $F""",
        """set -- a "b c" d; M=$1; shift; vllm serve $M "$@" "$*" """,
        """vllm serve $'a\\tb\\n' "a\\b\\"c" 'a'\\''b' a#b "a\\\nb" """,
        """A=1; (A=2); A=3 true; echo | A=4; { B=5; }; vllm serve $A $B""",
        """C="vllm serve m --x '{\\"a\\": 1}'"; eval "$C" """,
        """A=a; B=b; vllm serve $A/$B-x/$A $(basename /x/y/) `dirname /x/y` --origins '["*"]' a=/x/*""",
        """D="$(cd /usr && pwd)"; vllm serve "$D/m" 2>/dev/null""",
    ],
)
def test_the_words_are_those_that_bash_gives(script, tmp_path):
    recorder = """vllm() { shift; printf '%s\\0' "$@"; }\n"""
    printed = subprocess.run(["bash", "-c", recorder + script], cwd=tmp_path, capture_output=True, check=True).stdout
    assert read(script, tmp_path).arguments == tuple(printed.decode().split("\0")[:-1])


@pytest.mark.parametrize(
    ("script", "line", "cause"),
    [
        ("vllm serve $(cat model) --api-key KEY", 1, "the output of another command"),
        ("vllm serve m --api-key=KEY $(cat flags)", 1, "the output of another command"),
        ("vllm serve m --api-key KEY -tp $((1 + 1))", 1, "arithmetic"),
        ("vllm serve <model> --api-key KEY", 1, "placeholder"),
        ("vllm serve snapshots/* --api-key KEY", 1, "a pattern outside quotes"),
        ('vllm serve m --x {"a":1,"b":"KEY"}', 1, "a pattern outside quotes"),
        ("vllm serve m --x \u201cKEY\u201d", 1, "curly"),
        ("M=a/KEY\nvllm serve ${M##*/}", 2, "cuts, counts or replaces"),
        ("vllm serve $1 --api-key KEY", 1, "bash serve.sh ARGUMENT"),
        ("R=8\nif test -f KEY; then R=16; fi\nvllm serve m --max-lora-rank $R", 2, "`$R`, which is set under"),
        ("F=\n[ -d KEY ] && F=--enable-lora\nvllm serve m $F", 2, "`$F`, which is set under"),
        ("for m in a b; do\n  vllm serve $m --api-key KEY\ndone", 2, "in a loop"),
        ("vllm serve a --api-key KEY &\nvllm serve b", 1, "2 servers"),
        ("vllm serve m \\\n  # --old \\\n  --api-key KEY", 3, "a line starts with a flag"),
        ("\nvllm serve m --api-key 'KEY", 2, "a quote is not closed"),
        ("if true; then\nvllm serve m --api-key KEY", 1, "closing `fi`"),
        ("cat > c.yaml <<E\napi-key: KEY\nE\nvllm serve --config c.yaml", 4, "the script itself writes"),
        ("sudo docker exec box vllm serve m --api-key KEY", 1, "no server that is understood"),
        ("python serve.py --api-key KEY", 1, "no server that is understood"),
        ("lmdeploy serve --api-key KEY", 1, "`lmdeploy` can't be judged"),
        ("./other.sh KEY", 1, "not on this machine"),
        ("", 1, "no server that is understood"),
    ],
)
def test_what_cannot_be_known_is_refused_without_the_key(script, line, cause, tmp_path):
    script = script.replace("KEY", KEY)
    (tmp_path / "c.yaml").write_text("model: out-of-date")
    (tmp_path / "serve.sh").write_text(script)
    assert cause in refusal(script, tmp_path)
    message = refusal("@serve.sh", tmp_path)
    assert message.startswith(f"{tmp_path}/serve.sh:{line}: ")
    assert cause in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"#" * 1_000_001, "may have 1 MB"),
        (b"A=xx\n" + b"A=$A$A\n" * 60, "may have 5 MB"),
        (b"(" * 5000 + b" ", "is not closed"),
        (b"( " * 5000, "nested too deeply"),
        (b"source ./serve", "includes itself"),
        (b"vllm serve caf\xe9", "not UTF-8"),
        (b"binary\0\1\2", "not a text file"),
        (b"FROM vllm/vllm-openai\nCMD vllm serve m", "Dockerfile"),
        (b"[Service]\nExecStart=/usr/bin/env vllm serve m", "systemd unit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_script_or_is_too_large(content, cause, tmp_path):
    (tmp_path / "serve").write_bytes(content)
    assert cause in refusal("@serve", tmp_path)


def test_what_is_no_file(tmp_path):
    assert "No such file" in refusal("@serve.sh", tmp_path)
    assert "Is a directory" in refusal("@.", tmp_path)
    assert "takes only a path" in refusal(f"@serve.sh --api-key {KEY}", tmp_path)
    assert "may have 1 MB" in refusal("vllm serve " + "m" * 1_000_000, tmp_path)


PIECES = [*"'\"\\$(){}[]<>|&;#=~*` \n\tA1", "${", ":-", "$(", "<<", "if ", "fi", "case ", " in ", "cd ", "export "]
PIECES += ["vllm serve m ", "docker run ", "-e ", "-v ", "--config ", "bash -c ", "env "]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.booleans())
def test_any_text_is_read_or_refused(tmp_path_factory, text, as_arguments):
    folder = tmp_path_factory.getbasetemp()
    try:
        command = read_command(f"vllm serve {text}" if as_arguments else text, folder, "--serve")
    except InputError as error:
        assert str(error).startswith("--serve: ")
    else:
        assert read_command(command_text(command), folder / "elsewhere", "--serve") == command
