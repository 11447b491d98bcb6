"""Writes a result folder: the matrix, its evidence and its reports."""

from pathlib import Path

from lora_parity.core.events import Listener
from lora_parity.reports import write_reports
from lora_parity.results.folder import write_folder
from lora_parity.results.redaction import AnyMatrix
from lora_parity.results.replacing import replacing_results
from lora_parity.workflows.evidence import EvidenceTexts


def write_results(out: Path, matrix: AnyMatrix, evidence: EvidenceTexts, listener: Listener) -> AnyMatrix:
    """Writes the folder whole or not at all. Returns the matrix as it was written, with nothing private in it."""
    with replacing_results(out, listener) as draft:
        written = write_folder(draft, matrix, evidence)
        write_reports(draft, written)
    return written
