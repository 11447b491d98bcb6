"""Fetches and builds all that a run needs, and says in a `Setup` how its engine is to start."""

import os
from collections.abc import Mapping
from pathlib import Path

from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener
from lora_parity.envs.lock import Lock
from lora_parity.runner.conversion import converted_files
from lora_parity.runner.cpu_kernels import kernels
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.programs import build_environment
from lora_parity_harness.protocol import (
    KEY_VARIABLE,
    Setup,
)

CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
PROXIES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def prepare(plan: Plan, run: Run, lock: Lock, log: Path, listener: Listener) -> Setup:
    tokenizer = run.tokenizer.folder()
    model = run.model.folder() if run.weights else tokenizer
    folders = {name: str(source.folder()) for name, source in run.adapters.items() if run.weights or run.url}
    build_environment(plan, run, lock, log, listener)
    served_as = run.variant.side.entry.served_as
    setup = Setup(
        engine=run.variant.engine,
        module=run.variant.kind.module,
        own_process=run.variant.kind.own_process,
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
        converter=run.variant.kind.converter,
        converted=converted_files(plan, run, lock, log, listener),
    )
    return run.kernels.applied_to(setup)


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
    paths = [
        Path(path)
        for path in (setup.model, setup.tokenizer, *setup.adapters, *setup.converted.values(), setup.kernels)
        if path
    ]
    paths += [*run.files.values(), *([run.script.parent] if run.script else [])]
    return paths + [Path(variables[name]) for name in CERTIFICATES if os.path.exists(variables.get(name, ""))]
