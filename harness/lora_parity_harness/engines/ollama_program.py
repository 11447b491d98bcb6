"""Runs Ollama's server on loopback with a store of its own, and creates models in it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from lora_parity_harness.engines.base import Failure, Refusal
from lora_parity_harness.engines.gguf_conversion import file_in, note_refusal
from lora_parity_harness.engines.gguf_server import failed_assertion
from lora_parity_harness.engines.http_api import Rejected
from lora_parity_harness.engines.loopback import HOST, api_when_ready, free_port
from lora_parity_harness.protocol import CONVERTED_GGUF, FULL_DISK_WORDS, Conversion


class OllamaProgram:
    """One running `ollama serve`. Its models and its log are kept in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.log = folder / "server.log"
        port = free_port()
        self._variables = {
            **os.environ,
            "HOME": str(folder),
            "OLLAMA_HOST": f"{HOST}:{port}",
            "OLLAMA_MODELS": str(folder / "models"),
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_KEEP_ALIVE": "-1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
        }
        # It logs a line for each token that is scored, so that stays out of the run's log.
        with self.log.open("wb") as output:
            self._process = subprocess.Popen(["ollama", "serve"], env=self._variables, stdout=output, stderr=output)
        api = api_when_ready(self._process, port, "/api/version")
        if api is None:
            raise Failure(f"Ollama doesn't start: {self.log.read_text('utf-8', 'replace').strip()[-300:]}")
        self._api = api

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """Returns a route's reply. Ollama answers a model that it can't load with a server error, and runs on."""
        try:
            return self._api.call(route, body, patient=False)
        except Rejected as error:
            raise Refusal(f"Ollama refuses the request: {error}") from error
        except ConnectionError as error:
            if assertion := failed_assertion(self.log.read_text("utf-8", "replace")):
                raise Failure(f"Ollama's runner ended: {assertion}") from error
            if "HTTP 500" not in str(error) or re.search("signal|unexpectedly|EOF", str(error)):
                raise
            raise Refusal(f"Ollama refuses the request: {str(error).partition('HTTP 500: ')[2]}") from error

    def create(self, name: str, model: Path, adapter: Path | None, instructions: str, *flags: str) -> None:
        """Creates a model from a Modelfile with these files and further instructions, or raises Refusal."""
        lines = [f'FROM "{model}"']
        if adapter:
            lines.append(f'ADAPTER "{adapter}"')
        modelfile = self._folder / "Modelfile"
        modelfile.write_text("\n".join([*lines, instructions, ""]), "utf-8")
        command = ["ollama", "create", name, "--file", str(modelfile), *flags]
        done = subprocess.run(command, env=self._variables, capture_output=True, text=True, errors="replace")
        if done.returncode == 0:
            return
        message = done.stderr.rpartition("Error:")[2].strip()
        if done.returncode < 0 or re.search(FULL_DISK_WORDS, message):
            raise Failure(f"`ollama create` ended with the code {done.returncode}: {message}")
        raise Refusal(f"`ollama create` refuses it: {message}")

    def file_of(self, name: str) -> Path:
        """Returns the GGUF file in which Ollama keeps a model's weights."""
        modelfile = self.call("/api/show", {"model": name})["modelfile"]
        return Path(re.findall(r"^FROM (.+)$", modelfile, re.MULTILINE)[0])


def quantize(conversion: Conversion) -> None:
    """Quantises a converted model as `ollama create --quantize` does. That has only a few of llama.cpp's types."""
    output = Path(conversion.target, CONVERTED_GGUF)
    store = output.with_name("store")
    store.mkdir()
    ollama = OllamaProgram(store)
    try:
        quantization = conversion.settings["quantization"].upper()
        ollama.create("quantised", file_in(conversion.source), None, "", "--quantize", quantization)
        ollama.file_of("quantised").rename(output)
    except Refusal as refusal:
        note_refusal(output, str(refusal))
    finally:
        ollama.stop()
        shutil.rmtree(store)
