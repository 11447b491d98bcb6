"""Commits as pins and as the points of a search, with real git and real wheel builds."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from lora_parity.core.cache import Cache
from lora_parity.core.events import LogListener
from lora_parity.envs.lock import wheel_of
from lora_parity.envs.wheels import Wheels
from support.index import wheel
from support.repository import Repository

PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import zipfile

def build_wheel(folder, *_, **__):
    with zipfile.ZipFile(f"{folder}/lib-1.0-py3-none-any.whl", "w") as wheel:
        wheel.write("lib.py")
        wheel.writestr("lib-1.0.dist-info/METADATA", "Metadata-Version: 2.1\\nName: lib\\nVersion: 1.0\\n")
        wheel.writestr("lib-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("lib-1.0.dist-info/RECORD", "lib.py,,\\n")
    return "lib-1.0-py3-none-any.whl"
"""
ENTRY = "{engine: hf, env: {FAULTS: tokens if lib >= 1.5}, packages: {transformers: 5.0.0%s}}"


@pytest.fixture
def repository(tmp_path):
    """The fault comes from a side branch, and the commit before its merge doesn't build."""
    made = Repository(tmp_path / "my lib")
    made.first = made.commit("Begin", pyproject_toml=PYPROJECT, backend_py=BACKEND, lib_py="LEVEL = 1")
    made.git("switch", "--quiet", "--create", "side")
    made.side = made.commit("Plant it", lib_py="LEVEL = 2")
    made.git("switch", "--quiet", "main")
    made.broken = made.commit("Break the build", backend_py="raise RuntimeError('no build')")
    made.mended = made.commit("Mend it", backend_py=BACKEND)
    made.git("merge", "--quiet", "--no-ff", "side", "--message", "Merge the side")
    made.merge = made.git("rev-parse", "HEAD")
    made.last = made.commit("End")
    return made


@pytest.fixture
def bisect(command, project, repository):
    def call(good, bad, *arguments):
        spec = project.spec(f"checks: [tokens]\nmatrix: [{ENTRY % ''}]")
        ends = ["--good", good, "--bad", bad]
        code, out, err = command(
            "bisect", spec, "--package=lib", "--repo", repository.folder, *ends, "--json", *arguments
        )
        return json.loads(out) if code == 0 else (code, err)

    return call


def test_first_parent_history_is_searched_and_a_broken_build_is_stepped_around(bisect, repository):
    result = bisect(repository.first[:8], "HEAD", "--exhaustive")
    (boundary,) = result["boundaries"]
    assert (boundary["from"], boundary["to"], boundary["exact"]) == (repository.mended, repository.merge, True)
    assert boundary["commit"] == "Merge the side" and repository.side not in result["probes"]
    assert result["search"]["pin"] == [f"lib @ git+{repository.folder.as_uri()}@{repository.mended}"]
    tried = {probe["name"]: probe for probe in result["search"]["tried"]}
    assert tried[repository.broken]["reason"] == "build_failed: its wheel does not build: RuntimeError: no build"
    assert repository.git("status", "--porcelain") == ""


@pytest.mark.parametrize("address", ["{commit}/lib-0-py3-none-any.whl", "{commit}/"])
def test_published_wheels_are_fetched_instead(bisect, repository, index_server, address):
    # No wheel was published for the broken commit, and the others have one name whatever their version.
    for commit, version in {repository.first: 1.0, repository.mended: 1.7, repository.last: 1.8}.items():
        index_server.pages[f"/{commit}/lib-0-py3-none-any.whl"] = wheel("lib", version, [])
        index_server.pages[f"/{commit}/"] = (
            b'<a href="lib-0-cp38-abi3-win_amd64.whl"></a><a href="lib-0-py3-none-any.whl"></a>'
        )
    result = bisect(repository.first, "main", "--wheel-url", index_server.url.replace("simple", address))
    (boundary,) = result["boundaries"]
    assert (boundary["from"], boundary["to"], boundary["exact"]) == (repository.first, repository.mended, False)
    assert boundary["hidden_by"] == {repository.broken: "build_failed: its wheel could not be fetched: HTTP 404"}


def test_wrong_revisions_are_named(bisect, repository):
    for good, message in {
        "nope": "no commit, tag or branch `nope`",
        "side": f"part at {repository.first[:12]}",
    }.items():
        code, err = bisect(good, repository.mended)
        assert code == 2 and message in err


def test_a_spec_pins_commits_along_an_axis(command, project, repository, tmp_path):
    last, broken, first = (
        f"git+{repository.folder.as_uri()}@{commit}" for commit in ("main", repository.broken, repository.first)
    )
    entry = ENTRY % f', lib: ["{last}", "{broken}", "{first}"]'
    code, out, _ = command(
        "run", project.spec(f"checks: [tokens]\nreference: {ENTRY % ''}\nmatrix: [{entry}]"), "--json"
    )
    result = json.loads(out)
    assert [cell["status"] for cell in result["cells"]] == ["agree", "differs", "build_failed", "agree"]
    assert [(b["from"], b["to"], b["change"]) for b in result["boundaries"]] == [(first, last, "breaks")]
    lock = tmp_path / "lora-parity-results/matrix" / result["cells"][1]["evidence"]["lock"]
    assert code == 0 and f"lib @ git+{repository.folder.as_uri()}@{repository.last}\n" in lock.read_text()


def test_two_jobs_on_one_cache_build_a_commits_wheel_once(repository, tmp_path):
    """A second build would replace the wheel while the first job is resolving with it."""
    cache, builds = Cache(tmp_path / "shared"), tmp_path / "builds"
    noting = f"    open({str(builds)!r}, 'a').write('built ')\n    return"
    commit = repository.commit("Note each build", backend_py=BACKEND.replace("    return", noting))

    def pin(_):
        return Wheels(cache, LogListener()).pins({"lib": f"git+{repository.folder.as_uri()}@{commit}"})["lib"]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(pin, range(2))
    assert first == second and wheel_of(cache, "lib", first).is_file()
    assert builds.read_text() == "built "
