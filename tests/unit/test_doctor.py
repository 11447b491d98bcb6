from lora_parity.core.errors import RunFailure
from lora_parity.workflows import machine


def test_a_machine_on_which_no_runtime_works_is_told_why(command, monkeypatch):
    def load_class():
        raise RunFailure("skipped", "it is broken")

    monkeypatch.setattr(machine, "RUNTIME_CLASSES", dict.fromkeys(machine.RUNTIME_CLASSES, load_class))
    code, out, _ = command("doctor")
    assert (code, out.count("it is broken")) == (0, len(machine.RUNTIME_CLASSES))
    assert "no runtime works here" in out


def test_an_index_that_is_down_is_not_vouched_for_by_its_kept_answer(index_server, monkeypatch):
    assert machine.doctor()["can"]["index"]["ok"]
    monkeypatch.setitem(index_server.failing, "/simple/peft/", 503)
    assert not machine.doctor()["can"]["index"]["ok"]
