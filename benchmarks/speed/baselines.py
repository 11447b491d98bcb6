"""What people do without this tool. Both call the same harness, and neither judges or reports anything."""

import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import requests

from lora_parity.envs.runtimes.containers import connect
from work import FIRST, RELEASE, Figures, disk_of, requirements

HERE = Path(__file__).parent
TAG = "lora-parity-bench:baseline"


def dockerfile(work, base):
    """Each image is deleted once its cell has been through every scenario."""
    client, found = connect(), defaultdict(Figures)
    context, out = work.folder / "context", work.folder / "dockerfile-out"
    context.mkdir()
    out.mkdir()
    shutil.copy(HERE / "baseline.Dockerfile", context / "Dockerfile")
    shutil.copy(os.environ.get("SSL_CERT_FILE") or requests.certs.where(), context / "certificates.pem")
    mirror = {name: os.environ[name] for name in ["PIP_INDEX_URL"] if name in os.environ}
    volumes = [f"{work.inputs}:{work.inputs}:ro", f"{out}:{out}"]
    for release, scenarios in work.cells():
        arguments = {"BASE": base, "REQUIREMENTS": " ".join(requirements(release)), **mirror}
        for scenario, adapters in scenarios.items():
            figures, began = found[scenario], time.monotonic()
            image, _ = client.images.build(
                path=str(context), tag=TAG, buildargs=arguments, network_mode="host", rm=True, forcerm=True
            )
            built = time.monotonic()
            command = ["/opt/env/bin/python", *work.drive(out, adapters)]
            client.containers.run(TAG, command, volumes=volumes, network_mode="none", remove=True)
            figures.wall += time.monotonic() - began
            figures.building += built - began
            figures.engines += float((out / "seconds").read_text())
            if scenario in (FIRST, RELEASE):
                figures.images += image.attrs["Size"] - client.images.get(base).attrs["Size"]
                figures.disk = figures.images
            print(f"  transformers {release}, {scenario}: {figures}", file=sys.stderr)
        client.images.remove(TAG)
    return found


def plain_nox(work):
    """Venvs are reused, and uv's cache starts empty."""
    home, found = work.folder / "nox", defaultdict(Figures)
    (out := home / "out").mkdir(parents=True)
    env = os.environ | {"UV_CACHE_DIR": str(home / "uv"), "UV_HTTP_TIMEOUT": "300"}
    for release, scenarios in work.cells():
        nox = [sys.executable, "-m", "nox", "-r", "-f", HERE / "baseline_noxfile.py", "--envdir", home / release]
        for scenario, adapters in scenarios.items():
            figures, before, began = found[scenario], disk_of(home), time.monotonic()
            arguments = [" ".join(requirements(release)), *work.drive(out, adapters)]
            subprocess.run([*nox, "--", *arguments], env=env, check=True, capture_output=True)
            wall, engine = time.monotonic() - began, float((out / "seconds").read_text())
            figures.wall += wall
            figures.engines += engine
            figures.building += wall - engine
            figures.disk += disk_of(home) - before
    shutil.rmtree(home)
    return found
