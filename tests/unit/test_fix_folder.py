"""The folder that a repair goes into."""

import itertools
import shutil

import pytest

from lora_parity.core.errors import InputError
from lora_parity.spec.load import load_spec
from lora_parity.workflows.fix.folder import MARKER, check_folder, write_repair
from support.file_faults import contents, fail_at_each_step, files_in, killed_at


@pytest.mark.parametrize("content", ["5", "null", "[1]", '"text"', "{"])
def test_a_marker_that_holds_no_object_counts_as_none(project, tmp_path, content):
    spec = load_spec(project.spec("matrix: [{engine: hf}]"))
    folder = tmp_path / "repaired"
    folder.mkdir()
    (folder / MARKER).write_text(content)
    check_folder(folder, spec, None)

    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        check_folder(folder, spec, None)


class TwoFiles:
    """Stands for a repair."""

    def __init__(self, text):
        self.text = text

    def write(self, folder):
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            (folder / name).write_text(self.text)


def test_a_full_disk_leaves_the_earlier_repair(tmp_path):
    folder = tmp_path / "repaired"
    write_repair(TwoFiles("old"), folder)
    fail_at_each_step(lambda: write_repair(TwoFiles("new"), folder), folder)
    assert (folder / "adapter_config.json").read_text() == "new"


def test_a_kill_leaves_no_config_beside_other_weights_and_the_next_repair_is_accepted(project, tmp_path):
    spec = load_spec(project.spec("matrix: [{engine: hf}]"))
    folder = tmp_path / "repaired"
    for number in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        write_repair(TwoFiles("old"), folder)
        if not killed_at(number, lambda: write_repair(TwoFiles("newer"), folder)):
            break
        files = files_in(folder)
        assert files.get("adapter_config.json") in (None, files.get("adapter_model.safetensors"))
        check_folder(folder, spec, None)
        assert len(contents(folder)) == 3
    assert number > 6


@pytest.mark.parametrize("name", ["notes.txt", "adapter_config.json"])
def test_what_the_user_wrote_while_the_repair_was_worked_out_stays(tmp_path, name):
    folder = tmp_path / "repaired"
    write_repair(TwoFiles("old"), folder)
    (folder / name).write_text("mine")
    before = contents(folder)
    with pytest.raises(InputError, match=name):
        write_repair(TwoFiles("new"), folder)
    assert contents(folder) == before
