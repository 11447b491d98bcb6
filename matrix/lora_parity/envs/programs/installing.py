"""Puts a lock's programs and converters into the cache, and says how a program of the harness finds them."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Update
from lora_parity.envs import conda
from lora_parity.envs.index import Index
from lora_parity.envs.lock import Lock
from lora_parity.envs.locked_programs import CondaBuild, LockedPrograms
from lora_parity.envs.programs.converters import SCRIPTS, fetch_converters

#: The cache's folders with an installation of each server, and with each release's converters.
PROGRAMS = "programs"
CONVERTERS = "converters"
#: All the cache's folders that programs fill.
PROGRAM_FOLDERS = (PROGRAMS, CONVERTERS, conda.PACKAGE_CACHE)
#: The folder of an installation that goes on the PATH. It has links to the engine's programs and to no others, so
#: that nothing else of conda's hides what the venv or the system has.
ON_PATH = "on-path"
#: These variables tell the harness the folder with the converters, and the folders that come first on its PATH.
CONVERTERS_VARIABLE = "LORA_PARITY_CONVERTERS"
PROGRAMS_VARIABLE = "LORA_PARITY_PROGRAMS"


def _installation(cache: Cache, programs: LockedPrograms) -> Path:
    # That of the user's programs is only links to them.
    key = digest(programs.own.paths) if programs.own else programs.digest
    return cache.root / PROGRAMS / key


def _converters(cache: Cache, lock: Lock, programs: LockedPrograms) -> Path:
    return cache.root / CONVERTERS / f"{programs.converter}-{lock.pins[programs.converter]}"


def needed_folders(cache: Cache, lock: Lock) -> list[Path]:
    """Returns the folders that a program in the lock's environment must be able to read."""
    folders = []
    for programs in lock.programs.values():
        folders += [_installation(cache, programs), _converters(cache, lock, programs)]
    return list(dict.fromkeys(folders))


def stored_folders(cache: Cache, lock: Lock) -> list[str]:
    """Returns every folder that the lock's programs take up, as a path from the cache's root."""
    folders = needed_folders(cache, lock)
    for programs in lock.programs.values():
        folders += [conda.unpacked_folder(cache, build) for build in programs.builds]
    return [folder.relative_to(cache.root).as_posix() for folder in folders]


def program_variables(cache: Cache, lock: Lock) -> dict[str, str]:
    """Returns the variables by which the harness finds the lock's programs and converters. Most locks have none."""
    variables = {}
    on_path = []
    for programs in lock.programs.values():
        on_path.append(str(_installation(cache, programs) / ON_PATH))
        variables[PROGRAMS_VARIABLE] = os.pathsep.join(on_path)
        variables[CONVERTERS_VARIABLE] = str(_converters(cache, lock, programs))
    return variables


def unfetched_builds(cache: Cache, programs: LockedPrograms) -> list[CondaBuild]:
    """Returns the conda packages that have to be fetched before these programs can run."""
    if _installation(cache, programs).exists():
        return []
    return [build for build in programs.builds if not conda.unpacked_folder(cache, build).exists()]


def install_programs(cache: Cache, index: Index, lock: Lock, update: Update) -> None:
    """Installs those of the lock's programs and converters that are missing or damaged. Raises RunFailure."""
    for package, programs in lock.programs.items():
        installation = _installation(cache, programs)
        title = f"{package} {lock.pins[package]}"
        install = functools.partial(_install, cache, programs, title, update)
        _ensure(cache, installation, installation / ON_PATH / programs.names[0], install)

        converters = _converters(cache, lock, programs)
        fetch = functools.partial(_fetch, cache, index, programs.converter, lock.pins[programs.converter], update)
        _ensure(cache, converters, converters / SCRIPTS[0], fetch)


def _ensure(cache: Cache, folder: Path, main_file: Path, make: Callable[[Path], None]) -> None:
    """Makes a folder of the cache, unless it is there with its main file."""
    with cache.exclusive(f"mending-{folder.name}"):
        if not main_file.exists():
            cache.discard(folder)
        cache.made(folder.parent.name, folder.name, make)


def _fetch(cache: Cache, index: Index, package: str, version: str, update: Update, draft: Path) -> None:
    update(f"the converters of {package} {version}")
    fetch_converters(cache, index, package, version, draft)


def _install(cache: Cache, programs: LockedPrograms, title: str, update: Update, draft: Path) -> None:
    if programs.own:
        targets = programs.own.paths
    else:
        update(f"{title}, {len(programs.builds)} packages from conda-forge")
        _install_builds(cache, programs, title, draft)
        targets = {name: f"../bin/{name}" for name in programs.names if (draft / "bin" / name).exists()}
    server = programs.names[0]
    if server not in targets:
        raise RunFailure("not_run", f"conda-forge's {title} has no {server}")
    (draft / ON_PATH).mkdir(parents=True)
    for name, target in targets.items():
        (draft / ON_PATH / name).symlink_to(target)


def _install_builds(cache: Cache, programs: LockedPrograms, title: str, draft: Path) -> None:
    switch = cache.packages_offline()
    if switch and unfetched_builds(cache, programs):
        reason = f"{title} has to be fetched, and {switch} forbids that"
        raise RunFailure("not_run", f"{reason}. Run `lora-parity build` with a network first.")
    try:
        conda.install(cache, programs.builds, draft, _installation(cache, programs))
    except conda.ChannelError as error:
        # Nothing is compiled, so a failure is the network's or the disk's, and says nothing against the release.
        raise RunFailure("not_run", f"{title} could not be installed from conda-forge: {error}") from error
