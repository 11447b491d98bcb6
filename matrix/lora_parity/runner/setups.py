"""Fetches and builds all that a run needs, and says in a `Setup` how its engine is to start."""

import os
from collections.abc import Mapping
from pathlib import Path

from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener
from lora_parity.envs.lock import Lock
from lora_parity.runner.conversion import converted_files
from lora_parity.runner.cpu_kernels import compiled_kernels
from lora_parity.runner.images import image_options
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.programs import build_environment
from lora_parity.runner.server_settings import server_settings
from lora_parity_harness.protocol import KEY_VARIABLE, Setup

CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def prepare(plan: Plan, run: Run, lock: Lock, log: Path, listener: Listener) -> Setup:
    """Fetches the run's files and builds its environment. Returns what the harness needs to start the engine."""
    tokenizer = run.tokenizer.folder()
    model = run.model.folder() if run.loads_weights else tokenizer
    adapter_folders = {}
    if run.loads_weights or run.url:
        adapter_folders = {name: str(source.folder()) for name, source in run.adapters.items()}
    served_as = run.variant.loaded_entry.entry.served_as
    served_names = {folder: served_as[name] for name, folder in adapter_folders.items() if name in served_as}

    build_environment(plan, run, lock, log, listener)
    kernel_library = str(compiled_kernels(plan, lock, model, log, listener)) if run.needs_kernels else None
    converted = converted_files(plan, run, lock, log, listener)

    setup = Setup(
        engine=run.variant.engine,
        module=plan.module_of(run),
        own_process=run.variant.engine_row.own_process,
        model=str(model),
        tokenizer=str(tokenizer),
        device=run.device,
        dtype=run.dtype,
        context=plan.context,
        weights=run.loads_weights,
        adapters=list(dict.fromkeys(adapter_folders.values())),
        options=image_options(plan, run) | run.options | {name: str(path) for name, path in run.files.items()},
        settings=run.settings,
        trust_remote_code=plan.spec.file.trust_remote_code,
        shims=run.shims,
        kernels=kernel_library,
        cuda=run.variant.axes.get("cuda"),
        script=str(run.script) if run.script else None,
        url=run.url,
        served_names=served_names,
        spec_names={folder: name for name, folder in adapter_folders.items()},
        converter=run.variant.engine_row.converter,
        converted=converted,
    )
    return server_settings(run).applied_to(setup, plan, run, adapter_folders)


def server_variables(run: Run) -> dict[str, str]:
    """Returns the variables that it takes to reach a running server. Raises RunFailure if its API key is not set.

    They are no part of any cache key, and are written to no file.
    """
    if not run.url:
        return {}
    variables = {name: os.environ[name] for name in (*PROXY_VARIABLES, *CERTIFICATE_VARIABLES) if name in os.environ}
    if key_variable := run.variant.loaded_entry.entry.api_key_variable:
        api_key = os.environ.get(key_variable, "").strip()
        if not (api_key and api_key.isascii() and api_key.isprintable()):
            raise RunFailure("skipped", f"the variable {key_variable} is not set to the server's key")
        variables[KEY_VARIABLE] = api_key
    return variables


def readable_paths(run: Run, setup: Setup, variables: Mapping[str, str]) -> list[Path]:
    """Returns the files and folders that the run's engine must be able to read."""
    in_setup = [setup.model, setup.tokenizer, *setup.adapters, *setup.converted.values(), setup.kernels]
    paths = [Path(path) for path in in_setup if path]
    paths += [*run.files.values(), *run.command_files.values()]
    if deployment := run.variant.loaded_entry.gguf:
        paths += [file for export in deployment.exports for file in export.files]
    if run.script:
        paths.append(run.script.parent)
    for name in CERTIFICATE_VARIABLES:
        if os.path.exists(variables.get(name, "")):
            paths.append(Path(variables[name]))
    return paths
