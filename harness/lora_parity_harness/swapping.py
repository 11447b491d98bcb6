"""Replaces an adapter's weights in a running engine, in each way that the engine has, and notes what then answers.

It always asks for the next token, since a request for a prompt's logprobs passes the prefix cache by.
"""

from __future__ import annotations

import contextlib
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lora_parity_harness.decoys import opposite
from lora_parity_harness.engines.base import Lacking, LoadedEngine, Refusal, RoutedPrompt, SwapMethod, Swapper
from lora_parity_harness.protocol import Mailbox, SwapAnswers, SwapWay, TopTokens, WayAnswers
from lora_parity_harness.requests import Prompt
from lora_parity_harness.variations import CONFIG

ONE_TOKEN = {"max_new_tokens": 1}


class SwapSteps(NamedTuple):
    """What is done in one way of replacing an adapter."""

    method: SwapMethod
    #: Whether the new weights are written over the old ones. If not, they get a folder of their own.
    same_folder: bool
    #: Whether the old weights are then written into that folder, and the engine is not told.
    overwrites_afterwards: bool = False


STEPS: dict[SwapWay, SwapSteps] = {
    "in_place_same_folder": SwapSteps("in_place", same_folder=True),
    "in_place_new_folder": SwapSteps("in_place", same_folder=False),
    "reload_same_folder": SwapSteps("reload", same_folder=True),
    "reload_new_folder": SwapSteps("reload", same_folder=False),
    "new_id_same_folder": SwapSteps("new_id", same_folder=True),
    "new_id_new_folder": SwapSteps("new_id", same_folder=False),
    "from_tensors": SwapSteps("from_tensors", same_folder=True),
    "new_name": SwapSteps("new_name", same_folder=True),
    "same_id": SwapSteps("same_id", same_folder=True),
    "overwritten": SwapSteps("in_place", same_folder=False, overwrites_afterwards=True),
}


def answers_of_trainer(engine: LoadedEngine, adapter: str, prompts: list[Prompt]) -> SwapAnswers:
    """Returns what the new weights answer, what the old ones do, and what the new ones do on the old ones' prefix."""
    old_adapter = opposite(adapter)
    new = _next_tokens(engine, prompts, adapter)
    engine.use_adapter(old_adapter)
    old = _next_tokens(engine, prompts, old_adapter)
    text_prompts = [prompt for prompt in prompts if not prompt.media]
    return {"new": new, "old": old, "stale": engine.next_tokens_on_prefix(text_prompts, adapter)}


def try_each_swap(engine: LoadedEngine, adapter: str, prompts: list[Prompt], mailbox: Mailbox) -> SwapAnswers:
    """Returns what an engine answers once the adapter has taken the place of its opposite, in each way."""
    swapper = engine.swapper()
    # The folders are beside the mailbox, where a server of the user's can see them from outside any container.
    with _not_to_be_killed(mailbox), tempfile.TemporaryDirectory(dir=mailbox.folder) as folder:
        trials = _SwapTrials(engine, swapper, prompts, mailbox, Path(folder))
        answers: SwapAnswers = {"new": trials.first_answers(adapter), "ways": {}}
        answers["old"] = trials.first_answers(opposite(adapter))
        for way, steps in STEPS.items():
            if steps.method in swapper.methods:
                answers["ways"][way] = trials.after_swap(opposite(adapter), adapter, steps)
    answers["cache_block"] = swapper.cache_block()
    answers["prompts"] = [prompt.ids for prompt in prompts]
    return answers


@contextlib.contextmanager
def _not_to_be_killed(mailbox: Mailbox) -> Iterator[None]:
    """Has the orchestrator wait for the block to end before it kills the harness."""
    mailbox.must_clean_up.touch()
    try:
        yield
    finally:
        mailbox.must_clean_up.unlink()


def _next_tokens(engine: LoadedEngine, prompts: list[Prompt], adapter: str) -> list[TopTokens]:
    """Returns the likeliest next tokens after each prompt. Each is sent alone, so that it is always rounded alike."""
    answers = []
    for prompt in prompts:
        (output,) = engine.generate_together([RoutedPrompt(prompt, adapter)], ONE_TOKEN)
        if "top" not in output:
            raise Lacking("the server gives no logprobs for what it generates")
        answers.append(output["top"][0])
    return answers


class _SwapTrials:
    """Loads adapters under names that nothing else has, and unloads each whatever happens."""

    def __init__(
        self, engine: LoadedEngine, swapper: Swapper, prompts: list[Prompt], mailbox: Mailbox, folder: Path
    ) -> None:
        self._engine = engine
        self._swapper = swapper
        self._prompts = prompts
        self._mailbox = mailbox
        self._folder = folder

    def first_answers(self, adapter: str) -> list[TopTokens]:
        """Returns an adapter's answers under a name, and from a folder, that were never used."""
        with self._copy_of(adapter) as folder, self._loaded(folder) as name:
            return self._ask(name)

    def after_swap(self, old: str, new: str, steps: SwapSteps) -> WayAnswers:
        """Has the old weights answer the prompts, replaces them, and asks again."""
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(self._copy_of(old))
            name = stack.enter_context(self._loaded(folder))
            self._ask(name)

            if steps.same_folder:
                _copy_adapter(new, folder)
            else:
                folder = stack.enter_context(self._copy_of(new))
            if steps.method == "new_name":
                name = stack.enter_context(self._loaded(folder))
            else:
                try:
                    self._swapper.replace(name, str(folder), steps.method)
                except Refusal as error:
                    return {"refused": str(error)[:300]}
            if steps.overwrites_afterwards:
                _copy_adapter(old, folder)
            return self._answers_with_and_without_caches(name)

    def _answers_with_and_without_caches(self, name: str) -> WayAnswers:
        answers: WayAnswers = {"answers": self._ask(name)}
        with self._swapper.without_cached_prefixes():
            answers["without_prefixes"] = self._ask(name)
        if any(prompt.media for prompt in self._prompts) and self._swapper.forget_images():
            with self._swapper.without_cached_prefixes():
                answers["without_images"] = self._ask(name)
        return answers

    def _ask(self, name: str) -> list[TopTokens]:
        answers = []
        for prompt in self._prompts:
            self._end_if_stopped()
            answers += _next_tokens(self._engine, [prompt], name)
        return answers

    def _end_if_stopped(self) -> None:
        if self._mailbox.stop.exists():
            raise InterruptedError("the orchestrator has stopped the run")

    @contextlib.contextmanager
    def _copy_of(self, adapter: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            _copy_adapter(adapter, Path(folder))
            yield Path(folder)

    @contextlib.contextmanager
    def _loaded(self, folder: Path) -> Iterator[str]:
        self._end_if_stopped()
        name = f"lora-parity-swap-{secrets.token_hex(6)}"
        try:
            self._swapper.load(name, str(folder))
            yield name
        finally:
            # A load whose answer was lost may still have been made.
            self._swapper.unload(name)


def _copy_adapter(adapter: str, folder: Path) -> None:
    """Writes an adapter into a folder. Its files are new ones, since an engine may have mapped the old into memory."""
    for file in [Path(adapter, CONFIG), *Path(adapter).glob("adapter_model.*")]:
        (folder / file.name).unlink(missing_ok=True)
        shutil.copyfile(file, folder / file.name)
