"""The Python API. What is named here keeps working in later releases; the other modules are private.

Each command has its function here, which returns what the command prints with `--json`, and prints nothing.
"""

from lora_parity.core.errors import HubError, InputError, JobError, ParityError
from lora_parity.core.events import Listener, LogListener
from lora_parity.reports.sentences import sentences
from lora_parity.results.cells import Cell
from lora_parity.results.model import Boundary, Matrix
from lora_parity.results.searches import SearchResult
from lora_parity.spec.load import Spec, load_spec
from lora_parity.spec.validation import json_schema
from lora_parity.workflows.bisect import bisect
from lora_parity.workflows.build import build
from lora_parity.workflows.cache import list_cache, prune_cache
from lora_parity.workflows.check import check
from lora_parity.workflows.explain import explain, read_results, repro
from lora_parity.workflows.fix import fix
from lora_parity.workflows.init import init
from lora_parity.workflows.isolate import isolate
from lora_parity.workflows.machine import base_image, doctor, use_gpus
from lora_parity.workflows.plan import plan
from lora_parity.workflows.publish import report
from lora_parity.workflows.run import run
from lora_parity.workflows.watch import watch

__all__ = [
    "Boundary", "Cell", "HubError", "InputError", "JobError", "Listener", "LogListener", "Matrix", "ParityError",
    "SearchResult", "Spec", "base_image", "bisect", "build", "check", "doctor", "explain", "fix", "init", "isolate",
    "json_schema", "list_cache", "load_spec", "plan", "prune_cache", "read_results", "report", "repro", "run",
    "sentences", "use_gpus", "watch",
]  # fmt: skip
