"""`init` writes all its files or none."""

import pytest

from lora_parity import api
from support.file_faults import contents, fail_at_each_step


def test_a_full_disk_leaves_nothing_in_the_way_of_the_next_try(tmp_path):
    errors = fail_at_each_step(lambda: api.init(tmp_path / "new"), tmp_path / "new")
    assert {type(error) for error in errors} == {api.JobError}
    assert {path.name for path in (tmp_path / "new").iterdir()} == {"matrix.yaml", "spec.schema.json", "ticket-router"}


@pytest.mark.parametrize("folder", ["mine", "mine/matrix.yaml", "mine/matrix.yaml/new"])
def test_a_users_file_in_the_way_is_bad_input(tmp_path, folder):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/matrix.yaml").write_text("mine")
    with pytest.raises(api.InputError, match=r"matrix\.yaml"):
        api.init(tmp_path / folder)
    assert contents(tmp_path / "mine") == {"matrix.yaml": b"mine"}
