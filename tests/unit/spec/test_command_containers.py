"""Server commands in `docker run`, Compose files, manifests and the engines' config files."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_parity.spec.commands.reading import command_text, read_command
from lora_parity.spec.commands.written import Container, WrittenCommand
from support.commands import KEY, SAVED_AS, bare_environment, read, refusal  # noqa: F401

VLLM = ("vllm", "serve")
SGLANG = ("python3", "-m", "sglang.launch_server")


def test_docker_run_with_vllms_image(tmp_path):
    (tmp_path / "vars").write_text('# note\nA="quoted"\nB=from file\n')
    text = """sudo docker run --runtime nvidia --gpus '"device=0"' -itd --rm -u $(id -u):$(id -g) \\
        -v ~/.cache/huggingface:/root/.cache/huggingface -v "$(pwd)/out":/loras:ro -v named:/data \\
        --mount type=bind,src=./t.jinja,dst=/vllm-workspace/t.jinja \\
        --env "HF_TOKEN=$HF_TOKEN" -eB=2 --env-file vars -p 8000:8000 --ipc=host \\
        vllm/vllm-openai:v0.32.0 --model org/base --lora-modules a=/loras/a"""
    command = read(text, tmp_path)
    assert (command.program, command.arguments) == (VLLM, ("--model", "org/base", "--lora-modules", "a=/loras/a"))
    assert command.variables == {"A": '"quoted"', "B": "2", "HF_TOKEN": "${HF_TOKEN}"}
    assert command.container.image == "vllm/vllm-openai:v0.32.0"
    assert command.on_this_machine("/root/.cache/huggingface") == Path("/home/user/.cache/huggingface")
    assert command.on_this_machine("/loras/a") == tmp_path / "out/a"
    assert command.on_this_machine("t.jinja") == tmp_path / "t.jinja"
    assert command.on_this_machine("/data/a") is None


@pytest.mark.parametrize(
    ("text", "program", "arguments"),
    [
        ("podman run --device nvidia.com/gpu=all docker.io/vllm/vllm-openai m", VLLM, ("m",)),
        ("docker run --shm-size 32g lmsysorg/sglang python3 -m sglang.launch_server --tp 2", SGLANG, ("--tp", "2")),
        ("docker container run --entrypoint vllm vllm/vllm-openai serve m", VLLM, ("m",)),
        ("docker run -e M=in --entrypoint sh ours -c 'pip install x && vllm serve $M'", VLLM, ("in",)),
        ("M=out; docker run ours bash -c 'vllm serve $M'", VLLM, ("${M}",)),
        ("docker run -d redis; docker run ours:1 --model m --max-loras 2", VLLM, ("--model", "m", "--max-loras", "2")),
    ],
)
def test_what_a_container_starts(text, program, arguments, tmp_path):
    command = read(text, tmp_path)
    assert (command.program, command.arguments) == (program, arguments)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("docker run ours --model m", "Write out its entry point"),
        ("docker run vllm/vllm-openai vllm serve m", "starts vLLM's server itself"),
        ("docker run $OPTIONS vllm/vllm-openai m", "without `$OPTIONS`"),
        ("docker run --env-file gone vllm/vllm-openai m", "gone doesn't exist"),
        ("docker run vllm/vllm-openai --config /c.yaml", "is not mounted"),
        ("envsubst < t > c.yaml; docker run -v .:/etc vllm/vllm-openai --config /etc/c.yaml", "script itself writes"),
        ("vllm serve --config gone.yaml", "gone.yaml doesn't exist"),
        ("vllm serve --config=c.yaml", "as two words"),
        ("vllm serve --config", "with a file after it"),
    ],
)
def test_a_command_that_lacks_something(text, cause, tmp_path):
    assert cause in refusal(f"{text} --api-key {KEY}", tmp_path)


COMPOSE = """\
x-shared: &shared
  image: vllm/vllm-openai:${TAG:-latest}
  ipc: host
services:
  chat-page:
    image: ours/page
    env_file: not-here.env
    ports: [3000:8080]
  llm:
    <<: *shared
    env_file: [llm.env]
    environment:
      VLLM_ALLOW_RUNTIME_LORA_UPDATING: True
      HF_TOKEN:
    volumes:
      - ./adapters:/adapters:ro
      - cache:/root/.cache
      - {type: bind, source: ~/models, target: /models}
    command: >
      --model ${BASE:?give a model} --max-lora-rank $RANK
      --lora-modules '{"name": "a$$", "path": "/adapters/a"}'
volumes:
  cache:
"""


@pytest.mark.parametrize("saved", SAVED_AS)
def test_a_compose_file_as_people_save_it(saved, tmp_path, monkeypatch):
    folder = tmp_path / "deploy"
    folder.mkdir()
    (folder / "compose.yaml").write_bytes(saved(COMPOSE))
    (folder / ".env").write_bytes(saved('ORG=org\nBASE="${ORG}/base" # ours\nRANK=8\n'))
    (folder / "llm.env").write_bytes(saved("LITERAL='$ORG'\n"))
    monkeypatch.setenv("RANK", "32")
    mounts = {"/adapters": folder / "adapters", "/models": Path("/home/user/models")}
    assert read("@deploy/compose.yaml", tmp_path) == WrittenCommand(
        VLLM,
        ("--model", "org/base", "--max-lora-rank", "32", "--lora-modules", '{"name": "a$", "path": "/adapters/a"}'),
        tmp_path,
        {"LITERAL": "$ORG", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True", "HF_TOKEN": "${HF_TOKEN}"},
        Container("vllm/vllm-openai:latest", mounts, "/vllm-workspace"),
        frozenset({"HF_TOKEN"}),
    )


@pytest.mark.parametrize(
    "start",
    [
        "entrypoint: python3 -m sglang.launch_server\n    command: --model-path m\n      --mem-fraction-static 0.80",
        "command: [python3, -m, sglang.launch_server, --model-path, m, --mem-fraction-static, 0.80]",
        "environment: [M=m]\n    command: sh -c 'python3 -m sglang.launch_server --model-path $$M\n"
        "      --mem-fraction-static 0.80'",
    ],
)
def test_the_ways_to_write_a_services_command(start, tmp_path):
    (tmp_path / "a.yml").write_text(f"services:\n  sglang:\n    image: lmsysorg/sglang\n    {start}\n")
    command = read("@a.yml", tmp_path)
    assert (command.program, command.arguments) == (SGLANG, ("--model-path", "m", "--mem-fraction-static", "0.80"))


def test_an_override_file_is_not_passed_over(tmp_path):
    (tmp_path / "compose.yaml").write_text("services: {llm: {image: vllm/vllm-openai, command: m}}")
    override = tmp_path / "compose.override.yml"
    override.write_text("services: {llm: {ports: [1:1]}, other: {command: x}}")
    assert read("@compose.yaml", tmp_path).arguments == ("m",)
    override.write_text("services: {llm: {command: other}}")
    assert refusal("@compose.yaml", tmp_path).startswith(f"{override}:1: Compose merges this")


MANIFEST = """\
apiVersion: v1
kind: ConfigMap
metadata: {name: llm}
data:
  base: org/base
  config.yaml: |
    enable-lora: true
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: llm}
spec:
  template:
    spec:
      initContainers:
        - {name: fetch, image: vllm/vllm-openai, args: [other]}
      containers:
        - {name: proxy, image: nginx}
        - name: llm
          image: vllm/vllm-openai:latest
          command: ["/bin/sh", "-c"]
          args:
            - >-
              vllm serve $(BASE) --config /etc/llm/config.yaml
              --api-key $KEY --lora-modules a=/loras/a
          env:
            - {name: BASE, valueFrom: {configMapKeyRef: {name: llm, key: base}}}
            - {name: KEY, valueFrom: {secretKeyRef: {name: llm, key: key}}}
          volumeMounts:
            - {name: config, mountPath: /etc/llm}
            - {name: loras, mountPath: /loras, subPath: prod}
            - {name: cache, mountPath: /root/.cache}
      volumes:
        - {name: config, configMap: {name: llm}}
        - {name: loras, hostPath: {path: /srv/loras}}
        - {name: cache, persistentVolumeClaim: {claimName: cache}}
---
"""


@pytest.mark.parametrize("saved", SAVED_AS)
def test_a_manifest_as_people_save_it(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "of this machine, not of the pod")
    (tmp_path / "llm.yaml").write_bytes(saved(MANIFEST))
    assert read("@llm.yaml", tmp_path) == WrittenCommand(
        VLLM,
        ("org/base", "--enable-lora", "--api-key", "${KEY}", "--lora-modules", "a=/loras/a"),
        tmp_path,
        {"BASE": "org/base", "KEY": "${KEY}"},
        Container("vllm/vllm-openai:latest", {"/loras": Path("/srv/loras/prod")}, "/vllm-workspace"),
        frozenset({"KEY"}),
    )


@pytest.mark.parametrize("source", ["secretRef", "configMapRef"])
def test_a_default_is_not_assumed_where_the_cluster_may_set_the_variable(source, tmp_path):
    container = (
        f"{{image: x, envFrom: [{source}: {{name: y}}], command: [sh, -c, 'vllm serve $(BASE) -tp ${{TP:-1}}']}}"
    )
    (tmp_path / "pod.yaml").write_text(f"kind: Pod\nspec: {{containers: [{container}]}}")
    assert read("@pod.yaml", tmp_path).arguments == ("${BASE}", "-tp", "${TP}")


CONFIG = """\
model: org/base
max_lora_rank: 16
enable-lora: true
enforce-eager: false
enable-prefix-caching: false
lora-modules: [a=./a, b=./b]
override-generation-config: {temperature: 0.5}
"""
SWITCHES = "--enable-lora --no-enable-prefix-caching"
OVERRIDE = ("--override-generation-config", '{"temperature": 0.5}')


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize(
    ("text", "before", "after"),
    [
        ("@c.yaml", f"org/base --max_lora_rank 16 {SWITCHES} --lora-modules a=./a b=./b", ""),
        (
            "vllm serve other --max-lora-rank=64 --config c.yaml --lora-modules c=./c",
            f"other {SWITCHES}",
            "--max-lora-rank=64 --lora-modules c=./c",
        ),
        (
            "python -m vllm.entrypoints.openai.api_server --config c.yaml --no-enable-lora",
            "--model org/base --max_lora_rank 16 --no-enable-prefix-caching --lora-modules a=./a b=./b",
            "--no-enable-lora",
        ),
    ],
)
def test_the_command_line_wins_over_a_config_file(saved, text, before, after, tmp_path):
    (tmp_path / "c.yaml").write_bytes(saved(CONFIG))
    assert read(text, tmp_path).arguments == (*before.split(), *OVERRIDE, *after.split())


def test_a_config_file_of_sglang(tmp_path):
    (tmp_path / "c.yaml").write_text("model-path: m\nlora-paths: [a=./a]\n")
    assert read("@c.yaml", tmp_path) == WrittenCommand(SGLANG, ("--model-path", "m", "--lora-paths", "a=./a"), tmp_path)


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("model: m\napi-key: 'KEY", "not valid YAML"),
        ("model: m\napi-key: !KEY x", "not valid YAML"),
        ("model: m\napi-key: *KEY", "not valid YAML"),
        ("model: m\nport: !!int KEY", "not valid YAML"),
        ("model: m\nconfig: KEY.yaml", "can't name another"),
        ("services: {a: {image: vllm/vllm-openai, command: [{KEY: 1}]}}", "`command` is missing or has the wrong"),
        ('services: {a: {image: vllm/vllm-openai, command: "--api-key \'KEY"}}', "a quote"),
        ("services: {a: {image: vllm/vllm-openai, extends: KEY}}", "docker compose config"),
        ("services: {a: {image: vllm/vllm-openai, env_file: gone}}", "gone doesn't exist"),
        ("services: {a: &a {image: vllm/vllm-openai, command: KEY}, b: *a}", "2 servers"),
        ("kind: Pod\nimage: {{ .Values.KEY }}", "helm template"),
        ("kind: Secret\nstringData: {key: KEY}", "no server that is understood"),
        ("- KEY", "no server that is understood"),
        pytest.param(ALIASES, "may have 5 MB", id="aliases"),
        ("a: &a [*a]", "nested too deeply"),
    ],
)
def test_a_yaml_file_is_refused_without_the_key(content, cause, tmp_path):
    (tmp_path / "a.yaml").write_text(content.replace("KEY", KEY))
    assert cause in refusal("@a.yaml", tmp_path)


TEXT = st.lists(st.sampled_from([*"a'\"\\$ \n\r\t=:,~*{}#é\xa0\u2028\u201c", "${A}", "$(x)"]), max_size=6).map("".join)
FOLDERS = TEXT.map(lambda name: f"/x{name}")
CONTAINERS = st.builds(
    Container, st.just("ours:1"), st.dictionaries(FOLDERS, FOLDERS.map(Path), max_size=2), st.none() | FOLDERS
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(TEXT, max_size=3), FOLDERS, TEXT, st.none() | CONTAINERS, st.sampled_from([(), ("A",)]))
def test_any_command_is_read_back_from_its_text(arguments, folder, value, container, unset):
    if container is not None:
        # The folder that a container is started from has no unset variable.
        folder = folder.replace("${A}", "")
    command = WrittenCommand(VLLM, ("${A}", *arguments), Path(folder), {"V": value}, container, frozenset(unset))
    assert read_command(command_text(command), Path("/elsewhere"), "--serve") == command
