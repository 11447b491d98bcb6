"""A check and a runtime as a contributor would add them."""

from lora_parity.envs.runtimes.venv import VenvRuntime
from lora_parity_harness.requests import ScoreRequest, text_prompts


def questions(replay):
    prompts = text_prompts(ids[::-1] for ids in replay.script.prompts)
    yield from replay.ask("backwards", ScoreRequest(prompts, replay.adapter))


def check(comparison):
    return comparison.distance("backwards", "any")


class MarkedVenvs(VenvRuntime):
    name = "marked"

    def start(self, lock, launch):
        launch.env["MARKED"] = "1"
        return super().start(lock, launch)
