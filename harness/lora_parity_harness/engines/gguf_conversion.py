"""Converts a model or an adapter to GGUF, and finds the result again.

A converter's refusal is a result too. It is kept in the place of the file, so that other adapters can still be judged.
"""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from lora_parity_harness.engines import gguf_converter
from lora_parity_harness.engines.base import Refusal
from lora_parity_harness.protocol import CONVERTED_GGUF, FULL_DISK_WORDS, OUT_OF_MEMORY_WORDS, REFUSAL_FILE, Conversion

#: The converter's name for each dtype.
FILE_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
#: A failure with these words comes from this machine or this environment, and says nothing of the files.
_NOT_A_REFUSAL = (OUT_OF_MEMORY_WORDS, FULL_DISK_WORDS, r"ImportError|ModuleNotFoundError|MemoryError")
_ERROR_LINE = re.compile(r"^(?:ERROR:[\w.-]+:|(?=\w*Error\b))(.+)$", re.MULTILINE)


def convert(conversion: Conversion) -> None:
    """Writes the model in the dtype that is asked for, or the adapter in float32, as the converters do by default."""
    output = Path(conversion.target, CONVERTED_GGUF)
    with tempfile.TemporaryDirectory() as scratch:
        model = _links_to(Path(conversion.model), Path(scratch, "model"), with_code=conversion.trust_remote_code)
        if conversion.kind == "model":
            arguments = ["convert_hf_to_gguf.py", str(model), "--outtype", FILE_TYPES.get(conversion.dtype, "auto")]
        else:
            arguments = ["convert_lora_to_gguf.py", conversion.source, "--base", str(model), "--outtype", "f32"]
        command = [sys.executable, "-m", gguf_converter.__name__, *arguments, "--outfile", str(output)]
        run_or_note_refusal(command, output, f"llama.cpp's converter refuses the {conversion.kind}")


def _links_to(model: Path, folder: Path, *, with_code: bool) -> Path:
    """Returns a folder of links to the model's files. The converter would run a model's own code without asking."""
    folder.mkdir()
    for file in model.iterdir():
        if with_code or file.suffix != ".py":
            (folder / file.name).symlink_to(file)
    return folder


def run_or_note_refusal(command: list[str], output: Path, refusal: str) -> None:
    """Runs a program that writes `output`. If it declines, its reason is written beside that, after `refusal`."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    print(done.stdout)
    if done.returncode == 0:
        return
    last_line = done.stdout.strip().rpartition("\n")[2]
    if done.returncode < 0 or any(re.search(words, last_line) for words in _NOT_A_REFUSAL):
        raise RuntimeError(f"it ended with the code {done.returncode}: {last_line}")
    logged_errors = _ERROR_LINE.findall(done.stdout) if "Traceback" not in done.stdout else []
    note_refusal(output, f"{refusal}: {logged_errors[0] if logged_errors else last_line}")


def note_refusal(output: Path, reason: str) -> None:
    """Writes why there is no file in the place of that file."""
    output.unlink(missing_ok=True)
    output.with_name(REFUSAL_FILE).write_text(reason, "utf-8")


def file_in(converted: str) -> Path:
    """Returns the file that a conversion wrote, or raises its refusal. The user's own export is returned as it is."""
    folder = Path(converted)
    if (folder / REFUSAL_FILE).is_file():
        raise Refusal((folder / REFUSAL_FILE).read_text("utf-8"))
    if (folder / CONVERTED_GGUF).is_file():
        return folder / CONVERTED_GGUF
    return folder
