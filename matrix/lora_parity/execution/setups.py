"""Fetches and builds all that a run needs, and describes it to the harness."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from lora_parity.environments.lock import Lock
from lora_parity.errors import RunFailure
from lora_parity.events import Listener
from lora_parity.execution.kernels import kernels
from lora_parity.plan import Plan, Run
from lora_parity_harness.protocol import KEY_VARIABLE, Setup

CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
PROXIES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def build_environment(plan: Plan, run: Run, lock: Lock, log: Path, listener: Listener) -> None:
    with listener.step(f"{run.label}: building the environment") as update:
        plan.local_runtime.build(lock, log, update)


def prepare(plan: Plan, run: Run, lock: Lock, log: Path, listener: Listener) -> Setup:
    tokenizer = run.tokenizer.folder()
    model = run.model.folder() if run.weights else tokenizer
    folders = {name: str(source.folder()) for name, source in run.adapters.items() if run.weights or run.url}
    build_environment(plan, run, lock, log, listener)
    served_as = run.variant.side.entry.served_as
    return Setup(
        engine=run.variant.engine,
        model=str(model),
        tokenizer=str(tokenizer),
        device=run.device,
        dtype=run.dtype,
        context=plan.context,
        weights=run.weights,
        adapters=list(dict.fromkeys(folders.values())),
        options=run.options | {name: str(path) for name, path in run.files.items()},
        settings=run.settings,
        trust_remote_code=plan.spec.file.trust_remote_code,
        shims=run.shims,
        kernels=str(kernels(plan, lock, model, log, listener)) if run.needs_kernels else None,
        cuda=run.variant.axes.get("cuda"),
        script=str(run.script) if run.script else None,
        url=run.url,
        served_names={folder: served_as.get(name, name) for name, folder in folders.items() if run.url},
    )


def server_variables(run: Run) -> dict[str, str]:
    """What it takes to reach a running server. They are no part of any key, and are written to no file."""
    if not run.url:
        return {}
    variables = {name: os.environ[name] for name in (*PROXIES, *CERTIFICATES) if name in os.environ}
    if name := run.variant.side.entry.api_key_variable:
        key = os.environ.get(name, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            raise RunFailure("skipped", f"the variable {name} is not set to the server's key")
        variables[KEY_VARIABLE] = key
    return variables


def readable_paths(run: Run, setup: Setup, variables: Mapping[str, str]) -> list[Path]:
    paths = [Path(path) for path in (setup.model, setup.tokenizer, *setup.adapters, setup.kernels) if path]
    paths += [*run.files.values(), *([run.script.parent] if run.script else [])]
    return paths + [Path(variables[name]) for name in CERTIFICATES if os.path.exists(variables.get(name, ""))]
