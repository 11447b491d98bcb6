"""Writes a result folder: the matrix, its evidence and its reports."""

from pathlib import Path

from lora_parity.core.events import Listener
from lora_parity.reports import write_reports
from lora_parity.results.folder import write_folder
from lora_parity.results.model import Matrix
from lora_parity.workflows.evidence import EvidenceTexts


def write_results(out: Path, matrix: Matrix, evidence: EvidenceTexts, listener: Listener) -> Matrix:
    """Writes the folder, and returns the matrix as it was written there, with nothing private in it."""
    matrix = write_folder(out, matrix, evidence)
    write_reports(out, matrix, listener=listener)
    return matrix
