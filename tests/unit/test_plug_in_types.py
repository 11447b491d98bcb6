"""mypy must refuse a plug-in with a wrong signature, in each of the tables."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

ENGINE = """
from lora_parity_harness.engines.base import LoadedEngine
from lora_parity_harness.protocol import Conversion, Setup

def start(setup: {setup}) -> LoadedEngine: raise NotImplementedError
def convert(conversion: {conversion}) -> None: ...
"""
ROWS = """
import right_engine, wrong_engine
from lora_parity.analysis.checks import Check, base
from lora_parity.analysis.records.sides import Side
from lora_parity.core.cache import Cache
from lora_parity.core.engines import Engine
from lora_parity.envs.runtimes.table import RUNTIME_CLASSES
from lora_parity.envs.runtimes.venv import VenvRuntime
from lora_parity.results.findings import Finding
from lora_parity_harness.requests import Prompt, ScoreRequest

def takes_a_side(side: Side) -> Finding: raise NotImplementedError
class Right(VenvRuntime): ...
class TakesTooLittle(VenvRuntime):
    def __init__(self, cache: Cache) -> None: ...

Engine(right_engine, "hf", convert=right_engine.convert)
Engine(wrong_engine, "hf")  # wrong
Engine(right_engine, "hf", convert=wrong_engine.convert)  # wrong
Check(base.questions, base.check, cause=base.cause)
Check(base.questions, takes_a_side)  # wrong
Check(base.check, base.check)  # wrong
RUNTIME_CLASSES["right"] = lambda: Right
RUNTIME_CLASSES["wrong"] = lambda: TakesTooLittle  # wrong
ScoreRequest([Prompt([1, 2])])
ScoreRequest([[1, 2]])  # wrong
"""


def test_mypy_refuses_just_the_rows_whose_plug_in_has_a_wrong_signature(tmp_path):
    (tmp_path / "right_engine.py").write_text(ENGINE.format(setup="Setup", conversion="Conversion"))
    (tmp_path / "wrong_engine.py").write_text(ENGINE.format(setup="str", conversion="Setup"))
    (tmp_path / "rows.py").write_text(ROWS)
    command = [sys.executable, "-m", "mypy", *map(str, tmp_path.glob("*.py"))]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout

    refused = {int(line) for line in re.findall(r"rows\.py:(\d+): error", output)}
    wrong = {number for number, line in enumerate(ROWS.splitlines(), 1) if line.endswith("# wrong")}
    assert refused == wrong, output
