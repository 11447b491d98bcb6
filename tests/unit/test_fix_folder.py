"""The folder that a repair goes into."""

import pytest

from lora_parity.core.errors import InputError
from lora_parity.spec.load import load_spec
from lora_parity.workflows.fix.folder import MARKER, check_folder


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
