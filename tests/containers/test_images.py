"""The two ways of putting a layer of packages on an image."""

from docker.errors import NotFound
from docker.models.images import ImageCollection

from lora_parity import api
from lora_parity.envs.runtimes import docker
from lora_parity.envs.runtimes.docker import ENVIRONMENT_FILE, LAYER_FILE, PYTHON, TOOLKIT_FILE
from lora_parity.envs.runtimes.images import LOCAL_BASE, build_image, stack_image

SHOW = "cd /opt; find . -printf '%p %y %m %U %l\\n' | sort; cat env/site/é/*; $0 -c 'import one; print(one.VALUE)'"


def test_a_loaded_layer_is_the_one_that_the_dockerfile_makes(client, tmp_path):
    site, log = tmp_path / "site", tmp_path / "log"
    (site / "é").mkdir(parents=True)
    (site / "é" / ("long" * 40)).write_text("x" * 512)
    (site / "é/empty").touch(0o700)
    (site / "one.py").write_text("VALUE = 'imported'")
    parent, built, loaded = (f"lora-parity:test-{name}" for name in ("parent", "built", "loaded"))
    build_image(client, ENVIRONMENT_FILE, None, LOCAL_BASE, parent, log)
    build_image(client, LAYER_FILE, site, parent, built, log)
    stack_image(client, site, parent, loaded, log)

    def seen(tag):
        shown = client.containers.run(tag, ["sh", "-c", SHOW, PYTHON], user="1234", network_mode="none", remove=True)
        return shown.decode(), client.images.get(tag).labels

    assert seen(built) == seen(loaded)
    assert seen(loaded)[0].endswith("x" * 512 + "imported\n")
    # The toolkit's Dockerfile builds on a loaded layer.
    build_image(client, LAYER_FILE, site, loaded, "lora-parity:test-above", log)


def test_the_toolkit_comes_without_its_drivers_library(client, tmp_path):
    (dockerfile := tmp_path / "Dockerfile").write_text(
        "ARG PARENT\nFROM $PARENT\nRUN mkdir -p /usr/local/cuda/bin /usr/local/cuda/compat"
    )
    toolkit, built = "lora-parity:test-nvidia", "lora-parity:test-toolkit"
    build_image(client, dockerfile, None, LOCAL_BASE, toolkit, tmp_path / "log")
    build_image(client, TOOLKIT_FILE, None, LOCAL_BASE, built, tmp_path / "log", TOOLKIT=toolkit)
    assert client.containers.run(built, ["ls", "/usr/local/cuda"], network_mode="none", remove=True) == b"bin\n"


def test_doctor_pulls_no_image_unless_it_is_asked_to(monkeypatch):
    pulled = []

    def refuse(_images, name):
        pulled.append(name)
        raise NotFound(name)

    monkeypatch.setattr(docker, "image_id", lambda *_: None)
    monkeypatch.setattr(ImageCollection, "pull", refuse)
    assert ("doctor --pull" in api.doctor()["can"]["docker"]["detail"], pulled) == (True, [])
    assert (api.doctor(pull=True)["can"]["docker"]["ok"], len(pulled)) == (False, 1)
