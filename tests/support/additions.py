"""A check and a runtime as a contributor would add them. This module is also the check."""

from lora_parity.analysis.script import RecordRequest
from lora_parity.envs.runtimes.venv import VenvRuntime


def requests(replay):
    yield RecordRequest("backwards", "score", [ids[::-1] for ids in replay.script.prompts])


def check(comparison):
    return comparison.distance("backwards", "any")


class MarkedVenvs(VenvRuntime):
    name = "marked"

    def start(self, lock, launch):
        launch.env["MARKED"] = "1"
        return super().start(lock, launch)
