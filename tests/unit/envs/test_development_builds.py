import pytest

from lora_parity.core.errors import InputError
from lora_parity.envs.lock import Lock, Target
from lora_parity.envs.quirks import quirks
from lora_parity.runner import existing
from lora_parity.spec.load import load_spec
from lora_parity.spec.variants import multiply

BUILDS = [("sglang", "0.0.0.dev1+g0123abc"), ("sglang", "0.0.0"), ("vllm", "0.1.dev7+g0123abc.cu129")]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("package", "version"), BUILDS)
def test_a_build_without_a_number_has_the_quirks_of_a_future_release(package, version, device):
    assert quirks().applying({package: version}, device) == quirks().applying({package: "50.0"}, device)
    assert quirks().applying({package: version}, device) != quirks().applying({package: "0.1.0"}, device)


@pytest.fixture
def accept(project, cache, monkeypatch):
    def look(package, version):
        monkeypatch.setattr(existing, "look_into", lambda *_: Lock(Target("3.11", None), {package: version}, []))
        spec = load_spec(project.spec(f"reference: {{engine: {package}, environment: {{image: nightly}}}}"))
        (lock,) = existing.existing_locks(spec, multiply(spec, spec.reference, None), cache).values()
        return lock.pins

    return look


@pytest.mark.parametrize(("package", "version"), BUILDS)
def test_an_environment_with_such_a_build_is_accepted(accept, package, version):
    assert accept(package, version) == {package: version}


@pytest.mark.parametrize(("package", "version"), [("vllm", "0.1.0"), ("sglang", "0.3.1.dev2")])
def test_an_old_release_or_a_build_of_its_time_is_still_refused(accept, package, version):
    with pytest.raises(InputError, match="and this tool needs"):
        accept(package, version)
