"""Writes GGUF files and their settings into a repair's folder, and reads them back as a user's own would be."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lora_parity.spec.commands.written import WrittenCommand
from lora_parity.spec.gguf.deployment import GgufDeployment, GgufServe, GgufSettings
from lora_parity.spec.gguf.llama_command import PROGRAM, read_llama_command
from lora_parity.spec.gguf.modelfile import MODELFILE, create_command, modelfile_text, quoted, read_modelfile
from lora_parity.workflows.fix.folder import write_repair
from lora_parity.workflows.fix.gguf_files import GgufFiles
from lora_parity.workflows.served.gguf import ADAPTER_FILE, MODEL_FILE, TEMPLATE_FILE


@dataclass(frozen=True)
class GgufFolder:
    """The folder, which the user calls `text`. Files of the user's are not copied into it, but named by their paths."""

    text: str
    path: Path

    def write(self, files: GgufFiles, settings: Mapping[str, GgufSettings]) -> None:
        """Writes the new files, and what each kind of server needs. `settings` goes by `Engine.gguf_served_by`."""
        from lora_parity.models.repair.planning import Repair

        def write_files(folder: Path) -> None:
            for file, name in ((files.model, MODEL_FILE), (files.adapter, ADAPTER_FILE)):
                if file in files.new:
                    shutil.copyfile(file, folder / name)
            if "command" in settings and (template := settings["command"].chat_template) is not None:
                (folder / TEMPLATE_FILE).write_bytes(template.encode())
            if "Modelfile" in settings:
                model, adapter = _paths(files, ".")
                instructions = settings["Modelfile"].instructions
                text = modelfile_text(quoted(model), adapter and quoted(adapter), instructions)
                (folder / MODELFILE).write_bytes(text.encode())

        write_repair(Repair([], write_files, []), self.path)

    def modelfile(self) -> GgufServe:
        """Returns what the Modelfile that was written serves."""
        return read_modelfile(self.path / MODELFILE, create_command(os.path.join(self.text, MODELFILE)))

    def command(self, files: GgufFiles, settings: GgufSettings, before: GgufDeployment) -> GgufServe:
        """Returns what llama.cpp's command for these files serves. It keeps the other flags of the one `before`."""
        model, adapter = _paths(files, self.text)
        arguments = ["-m", model]
        if adapter:
            arguments += ["--lora", adapter]
        for flag in (*before.other_flags, *settings.flags):
            arguments += flag.words
        if settings.chat_template is not None:
            arguments += ["--chat-template-file", os.path.join(self.text, TEMPLATE_FILE)]
        return read_llama_command(WrittenCommand((PROGRAM,), tuple(arguments), Path.cwd()), "--out")


def _paths(files: GgufFiles, folder: str) -> tuple[str, str | None]:
    """Returns the paths by which to name the model and the adapter, if the new files are in `folder`."""
    model = os.path.join(folder, MODEL_FILE) if files.model in files.new else str(files.model)
    if files.adapter is None:
        return model, None
    return model, os.path.join(folder, ADAPTER_FILE) if files.adapter in files.new else str(files.adapter)
