"""An image that the tool didn't make: it has an entry point, no pip, and its engine where SGLang's images do."""

import io
import subprocess
import sys
import tarfile

import pytest

from lora_parity import api
from lora_parity.envs.runtimes.images import LOCAL_BASE
from support.environments import install

NAME = "lora-parity:test-serving"
DOCKERFILE = f"""FROM {LOCAL_BASE}
RUN python3 -m venv --without-pip /opt/sglang
COPY site /srv/site
RUN echo "import site; site.addsitedir('/srv/site')" > "$(echo /opt/sglang/lib/*/site-packages)/srv.pth"
ENTRYPOINT ["/bin/false", "serve"]
"""
OWN_CODE = """
class Mine:
    def __init__(self, setup):
        pass

    def generate(self, ids, settings):
        return [65 + len(ids) % 26] * settings["max_new_tokens"]

start = Mine
"""


def build(client, folder, release):
    install(sys.executable, "--target", folder / "site", f"vllm=={release}")
    (folder / "Dockerfile").write_text(DOCKERFILE)
    with tarfile.open(fileobj=(context := io.BytesIO()), mode="w") as archive:
        archive.add(folder, ".")
    context.seek(0)
    return client.images.build(fileobj=context, custom_context=True, tag=NAME, rm=True, network_mode="none")[0]


def test_an_image_is_run_as_it_is_and_keyed_by_its_id(client, run_spec, project, tmp_path):
    project.adapter("lora", r=1, lora_alpha=16)
    text = "runtime: venv\nstress: none\nadapters: {a: lora}\n"
    text += f"matrix: [{{engine: ENGINE, environment: {{image: '{NAME}'}}}}]"
    first = build(client, tmp_path / "first", "1.0.0")
    cell = run_spec(text.replace("ENGINE", "vllm")).cells[1]
    assert (cell.label, cell.status) == ("vllm 1.0.0", "agree")
    with pytest.raises(api.InputError, match="has no sglang"):
        run_spec(text.replace("ENGINE", "sglang"))
    client.images.remove(first.id)
    with pytest.raises(api.InputError, match="is not among Docker's images"):
        run_spec(text.replace("ENGINE", "vllm"))
    build(client, tmp_path / "second", "1.1.0")
    assert run_spec(text.replace("ENGINE", "vllm")).cells[1].status == "differs"


def test_the_users_own_code_runs_in_docker(run_spec, project):
    (project.folder / "mine.py").write_text(OWN_CODE)
    cell = run_spec("runtime: docker\nstress: none\nchecks: [greedy]\nmatrix: [{engine: ./mine.py}]").cells[1]
    assert (cell.settings["runtime"], cell.status) == ("docker", "agree")


@pytest.mark.extra
def test_the_same_image_runs_in_apptainer(client, run_spec, project, tmp_path, monkeypatch):
    """It needs the program apptainer on PATH, such as conda-forge's."""
    project.adapter("lora", r=1, lora_alpha=16)
    (tmp_path / "image.tar").write_bytes(b"".join(build(client, tmp_path / "image", "1.1.0").save(named=True)))
    monkeypatch.setenv("APPTAINER_CACHEDIR", str(tmp_path / "apptainer"))
    source = f"docker-archive://{tmp_path}/image.tar"
    subprocess.run(
        ["apptainer", "build", "--mksquashfs-args=-noI -noD -noF", project.folder / "a.sif", source], check=True
    )
    entry = "{engine: vllm, environment: {apptainer: a.sif}, env: {VALUE: 'a,b'}}"
    cell = run_spec(f"runtime: venv\nstress: none\nadapters: {{a: lora}}\nmatrix: [{entry}]").cells[1]
    assert (cell.label, cell.settings["runtime"], cell.status) == ("vllm 1.1.0", "Apptainer", "differs")
