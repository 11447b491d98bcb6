import pytest

from lora_parity import api
from support.fixtures import REFERENCE

LIGHT = "adapters: {a: good}\nchecks: [base, adapter]\nstress: none\n"


def test_a_run_is_read_back_as_it_was_returned(project, tmp_path, capsys):
    spec = project.spec(
        REFERENCE + LIGHT + "matrix: [{engine: hf, packages: {peft: 0.5.0}, env: {FAULTS: adapter if True}}]"
    )
    matrix = api.run(api.load_spec(str(spec)), str(tmp_path / "out"))
    assert matrix.fails and [cell.failed_checks for cell in matrix.cells] == [[], ["adapter"]]
    assert api.read_results(tmp_path / "out").to_json() == matrix.to_json()
    assert (tmp_path / "out/index.html").exists() and capsys.readouterr() == ("", "")
    with pytest.raises(api.InputError, match=r"unknown executor `rey`\. Did you mean `ray`"):
        api.load_spec(spec, executor="rey")


def test_both_searches(project, tmp_path):
    spec = api.load_spec(project.spec(LIGHT + "matrix: [{engine: hf, env: {FAULTS: adapter if lib > 1.0}}]"))
    found = api.bisect(spec, tmp_path / "out", package="lib", good="1.0", bad="1.1")
    assert api.sentences(found)[0].startswith("lib 1.0 → 1.1 breaks `adapter`")
    assert isinstance(api.read_results(tmp_path / "out"), api.SearchResult)
    for name, version in (("good", "1.0"), ("bad", "1.1")):
        (tmp_path / name).write_text(f"lib=={version}\ntransformers==5.0.0")
    found = api.isolate(spec, tmp_path / "out", good=tmp_path / "good", bad=tmp_path / "bad", narrow=False)
    assert found.to_json()["culprits"] == [{"package": "lib", "from": "1.0", "to": "1.1"}]


def test_each_command_has_its_function(project, tmp_path):
    spec = api.load_spec(project.spec(LIGHT + "matrix: [{engine: hf, env: {FAULTS: KeyError if lib > 1.0}}]"))
    for name, version in (("good", "1.0"), ("bad", "1.1")):
        (tmp_path / name).write_text(f"lib=={version}\ntransformers==5.0.0")
    ends = {"good": tmp_path / "good", "bad": tmp_path / "bad"}
    found = api.isolate(spec, tmp_path / "out", **ends, narrow=False, crash=True, adapter="a", refresh=True)
    assert found.search.pin == ["lib==1.0"]
    assert api.explain(str(tmp_path / "out"))["cell"]["reason"] == "KeyError: 'planted'"
    assert list(api.report([str(tmp_path / "out")], str(tmp_path / "site"), formats=["csv"])) == [tmp_path / "site"]
    assert api.plan(api.load_spec(project.spec(REFERENCE)))["runs"] == {"planned": 1, "cached": 0}
