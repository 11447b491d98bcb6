"""Says which server's command a cell's verdict holds for, and which of that server's faults the files suggest.

There is a module for each kind of server.
"""

from collections.abc import Mapping
from typing import Protocol

from lora_parity.analysis.records.sides import SideRule
from lora_parity.runner.plan import Plan, Run
from lora_parity.workflows.served import gguf, running, started
from lora_parity.workflows.served.cell import ServedCell
from lora_parity_harness.protocol import Record


class ServerKind(Protocol):
    """The functions of each of this package's modules for a kind of server."""

    def served_cell(self, plan: Plan, run: Run, adapter: str | None, records: Mapping[str, Record]) -> ServedCell:
        """Returns the command that a cell's verdict holds for, and what that has beyond the plain one."""

    def rules(self, plan: Plan, run: Run, adapter: str | None, records: Mapping[str, Record]) -> list[SideRule]:
        """Returns the rules that name those causes which lie in how the server is started or asked."""


def server_kind(run: Run) -> ServerKind:
    """Returns the module for the run's kind of server."""
    if run.variant.engine_row.gguf_served_by:
        return gguf
    if run.url:
        return running
    return started
