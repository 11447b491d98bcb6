"""Which images `check` measures on. The fake engine stands for both sides, and can't take any."""

import json

import pytest

from support import serving
from support.images import plain

pytestmark = pytest.mark.usefixtures("run_spec")


@pytest.fixture(autouse=True)
def adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    serving.write_adapter(tmp_path / "adapter")


@pytest.fixture
def own_images(tmp_path):
    (tmp_path / "a.png").write_bytes(plain("red"))
    (tmp_path / "cases.jsonl").write_text('{"prompt": "What is this?", "image": "a.png"}\n')
    return "--cases=cases.jsonl"


@pytest.fixture
def check(command):
    return lambda *arguments: command(
        "check", "./adapter", "--engine=vllm==1.0.0", "--runtime=venv", "--device=cpu", "--out=out", *arguments
    )


def test_where_the_built_in_images_cannot_be_used_text_is_judged_and_images_are_not_cleared(check, tmp_path):
    serving.write_vision_model(tmp_path / "model")
    code, text, errors = check()
    assert code == 0
    assert "The built-in images can't be used here" in errors
    cell = json.loads((tmp_path / "out/matrix.json").read_text())["cells"][1]
    assert (cell["status"], cell["not_measured"]) == ("agree", ["image"])
    assert "as far as could be measured here" in text.splitlines()[0]


def test_a_users_own_images_are_never_dropped_for_a_verdict_on_text(check, own_images, tmp_path):
    serving.write_vision_model(tmp_path / "model")
    code, _, errors = check(own_images, "--strict")
    assert code != 0
    assert "the reference, transformers, can't run" in errors
    assert "only text is judged" not in errors


def test_a_model_without_a_tower_is_judged_without_the_column_of_images(check, own_images, tmp_path):
    serving.write_model(tmp_path / "model")
    code, _, errors = check(own_images, "--strict")
    assert code == 0
    assert "no use is made of `image`" in errors
