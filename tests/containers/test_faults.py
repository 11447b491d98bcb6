"""What goes wrong around containers, and what they can reach."""

import json

import pytest

from lora_parity import api
from lora_parity.core.events import LogListener
from lora_parity.envs.runtimes.ledger import entries
from support.fixtures import REFERENCE
from support.processes import logged, signalled

FIRST = REFERENCE.replace(": {", ": &first {", 1)
LIGHT = "runtime: docker\nadapters: {a: good}\nchecks: [base, adapter]\nstress: none\n"


def containers(client, cache):
    found = client.api.containers(all=True, filters={"label": "lora-parity"})
    return [one["State"] for one in found if str(cache.root) in one["Command"]]


@pytest.mark.parametrize(
    ("signal", "point", "left"),
    [
        # While the first layer is being sent.
        ("SIGKILL", ("envs.runtimes.images", "_document", 1), []),
        ("SIGINT", ("runner.process", "LocalProcess.ask", 3), []),
        ("SIGKILL", ("runner.process", "LocalProcess.ask", 3), ["running"]),
    ],
)
def test_after_a_signal_no_container_outlives_the_next_start(command, project, cache, client, signal, point, left):
    arguments = ["run", project.spec(REFERENCE + LIGHT), "--out", project.folder / "out", "--strict"]
    assert signalled(signal, point, *arguments).returncode in (130, -9)
    assert containers(client, cache) == left
    assert (command(*arguments)[0], containers(client, cache)) == (0, [])


def test_docker_stopping_midway_is_no_verdict(project, relay, cache, client, tmp_path):
    class Stopper(LogListener):
        def step(self, title):
            relay.cut |= title.endswith("FAKE=any: starting")
            return super().step(title)

    # With one job, the second engine starts only when the reference is done.
    spec = api.load_spec(project.spec(FIRST + LIGHT + "matrix: [{<<: *first, env: {FAKE: any}}]"), jobs=1)
    cell = api.run(spec, tmp_path / "out", listener=Stopper()).cells[1]
    assert (cell.status, cell.reason[:13]) == ("not_run", "Docker failed")
    relay.cut = False
    again = api.run(spec, tmp_path / "out")
    assert (again.cells[1].status, again.runs, containers(client, cache)) == ("agree", {"executed": 1, "cached": 1}, [])


def test_a_container_writes_only_to_its_own_and_a_specs_text_is_no_code(run_spec, cache):
    text = "$(echo one); `echo two` \"'"
    entry = {"env": {"FAKE": "confined", "VALUE": text}, "options": {"hf": {"key": text}}}
    assert run_spec(LIGHT, REFERENCE.replace("hf,", f"hf, {json.dumps(entry)[1:-1]},")).cells[0].status == "agree"
    assert logged(cache, "writable: (.*)") == [str([False] * 5 + [True])]
    assert logged(cache, "sockets: (.*)") == ["[] networks: ['lo']"]
    assert logged(cache, "value: (.*)") == [f"{text} { {'key': text} }"]


def test_a_deleted_image_is_built_again_a_hung_engine_is_removed_and_prune_takes_the_rest(
    run_spec, command, project, cache, client
):
    run_spec(LIGHT)
    *_, torch, rest = entries(cache)[0].parts
    client.images.remove(rest)
    project.adapter("hang", behaviour="hang")
    spec = LIGHT.replace("a: good", "a: good, b: hang") + "timeout: 5"
    matrix = run_spec(spec, REFERENCE.replace("hf,", "hf, env: {FAKE: any},"))
    assert ([cell.status for cell in matrix.cells], containers(client, cache)) == (["agree", "timeout"], [])
    assert json.loads(command("cache", "--json")[1])["bytes"]["images"] > 0
    command("cache", "prune", "--all")
    assert client.images.list(torch) == client.images.list(rest) == []
    assert client.images.list("lora-parity-base")
