"""Lists the files that a node must be sent for a run, and points the run at their places on that node."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lora_parity.core.cache import Cache, digest
from lora_parity.core.files import file_digest
from lora_parity.envs.lock import commit_time, wheel_of
from lora_parity.models.fetch import Source
from lora_parity.models.file_lists import needed_files
from lora_parity.runner.cluster.node import RECEIVED
from lora_parity.runner.plan import Run
from lora_parity.runner.subject import Subject

CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class FolderTransfer:
    """One folder to send to a node."""

    #: Its path from the root of the node's cache. It is named by its content, so it is sent only once.
    path: str
    #: Where each of its files is on the driver, by its name in the folder.
    files: dict[str, Path]

    def chunks(self) -> Iterator[tuple[str, bytes]]:
        """Yields each file's content in chunks, with its name. An empty file has one empty chunk."""
        for name, path in self.files.items():
            with path.open("rb") as file:
                yield name, file.read(CHUNK_BYTES)
                while chunk := file.read(CHUNK_BYTES):
                    yield name, chunk


def run_for_node(cache: Cache, run: Run, node_root: Path) -> tuple[Run, list[FolderTransfer]]:
    """Returns the run with its paths under `node_root`, the node's cache, and the folders that must be there."""
    assert run.lock
    transfers: list[FolderTransfer] = []

    def send(path: str, folder: Path, files: Iterable[Path]) -> None:
        files_by_name = {file.relative_to(folder).as_posix(): file for file in files}
        transfers.append(FolderTransfer(path, files_by_name))

    def source_on_node(source: Source, kind: str, *, needed: bool = True) -> Source:
        """Returns a model, tokenizer or adapter as the node sees it. Its files are sent only if they are `needed`."""
        path = f"{RECEIVED}/{kind}-{source.key}"
        if needed:
            folder = source.folder()
            names = sorted(file.name for file in folder.iterdir() if file.is_file())
            send(path, folder, [folder / name for name in needed_files(names, kind)])
        return dataclasses.replace(source, folder=functools.partial(Path, node_root, path), config=dict)

    def file_on_node(file: Path) -> Path:
        """Returns the node's path of a file that the spec names. A user's engine is sent with the code beside it."""
        folder = file.parent
        files = run.code if file == run.script else [file]
        hashes = {str(sent.relative_to(folder)): file_digest(sent) for sent in files}
        path = f"{RECEIVED}/files-{digest(hashes)}"
        send(path, folder, files)
        return node_root / path / file.name

    # The wheel of a commit is built by the driver, and no index has it.
    for package, pin in run.lock.pins.items():
        wheel = wheel_of(cache, package, pin) if commit_time(pin) else None
        if wheel:
            send(wheel.parent.relative_to(cache.root).as_posix(), wheel.parent, [wheel])

    files_on_node = {written: file_on_node(file) for written, file in run.variant.loaded_entry.files.items()}
    loaded_entry = dataclasses.replace(run.variant.loaded_entry, files=files_on_node)
    variant = dataclasses.replace(run.variant, loaded_entry=loaded_entry)

    # A node only starts the engine, so it needs no more of the subject than its files.
    adapters_needed = run.loads_weights or bool(run.url)
    subject = Subject(
        source_on_node(run.model, "model", needed=run.loads_weights),
        source_on_node(run.tokenizer, "tokenizer"),
        {name: source_on_node(source, "adapter", needed=adapters_needed) for name, source in run.adapters.items()},
        caveat=run.subject.caveat,
    )
    return dataclasses.replace(run, variant=variant, subject=subject), transfers
