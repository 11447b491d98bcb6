"""Sends prompts to an engine in each way that they can reach it. Every way must end as the prompt does alone."""

from __future__ import annotations

from typing import Any

from lora_parity_harness.engines.base import LoadedEngine, RoutedPrompt, ServingEngine
from lora_parity_harness.protocol import Item, ItemPairs
from lora_parity_harness.requests import Batch, Prompt
from lora_parity_harness.variations import decoy

#: The prompts that only keep the engine busy are cut to this many tokens.
FILLER_TOKENS = 2
MOST_DECOYS = 16


class _Sender:
    """Has an engine continue prompts, always with the same settings."""

    def __init__(self, engine: LoadedEngine, adapter: str | None, settings: dict[str, Any]) -> None:
        self._engine = engine
        self._adapter = adapter
        self._settings = settings

    def _forget_prefixes(self) -> None:
        if isinstance(self._engine, ServingEngine):
            self._engine.forget_prefixes()

    def send(self, prompt: Prompt, adapter: str | None) -> Item:
        """Continues one prompt with any adapter, and with whatever the prefix cache holds."""
        return self._engine.generate_together([RoutedPrompt(prompt, adapter)], self._settings)[0]

    def alone(self, prompt: Prompt) -> Item:
        """Continues one prompt, with an empty prefix cache."""
        self._forget_prefixes()
        return self.send(prompt, self._adapter)

    def among(self, prompts: list[Prompt], fillers: list[RoutedPrompt]) -> list[Item]:
        """Continues the prompts in one call. The fillers are spread between them, so that some wait in the queue."""
        self._forget_prefixes()
        queue: list[RoutedPrompt] = []
        places = []
        for index, prompt in enumerate(prompts):
            places.append(len(queue))
            queue.append(RoutedPrompt(prompt, self._adapter))
            queue += fillers[index :: len(prompts)]
        outputs = self._engine.generate_together(queue, self._settings)
        return [outputs[place] for place in places]


def try_each_way(engine: LoadedEngine, adapter: str | None, settings: dict[str, Any], batch: Batch) -> Item:
    """Returns an item with a key for each way that the engine has. It pairs the outputs alone with that way's."""
    sender = _Sender(engine, adapter, settings)
    prompts = batch.prompts
    alone = [sender.alone(prompt) for prompt in prompts]

    def paired_among(fillers: list[RoutedPrompt]) -> ItemPairs:
        return list(zip(alone, sender.among(prompts, fillers)))

    item: Item = {}
    item["repeated"] = [(alone[0], sender.alone(prompts[0]))]
    item["together"] = paired_among([])
    if not isinstance(engine, ServingEngine):
        return item

    item["crowded"] = paired_among(_fillers(prompts, [adapter] * batch.crowd))
    decoys: list[str] = []
    if engine.slots and adapter:
        decoys = [decoy(adapter, number) for number in range(min(engine.slots, MOST_DECOYS))]
        item["mixed"] = paired_among(_fillers(prompts, [*decoys, None]))

    prompt = prompts[0]
    expected = alone[0]
    if engine.caches_prefixes:
        prompt = batch.long
        expected = sender.alone(prompt)
        item["cached"] = [(expected, output) for output in _from_cached_prefixes(engine, sender, prompt, adapter)]
    if adapter and decoys:
        item["reloaded"] = [(expected, _under_a_used_name(engine, sender, prompt, adapter, decoys[0]))]
    return item


def _fillers(prompts: list[Prompt], adapters: list[str | None]) -> list[RoutedPrompt]:
    """Returns a short prompt for each of the adapters. They are the ends of the prompts in turn, without any media."""
    fillers = []
    for index, adapter in enumerate(adapters):
        ids = prompts[index % len(prompts)].ids
        fillers.append(RoutedPrompt(Prompt(ids[-FILLER_TOKENS:]), adapter))
    return fillers


def _from_cached_prefixes(engine: ServingEngine, sender: _Sender, prompt: Prompt, adapter: str | None) -> list[Item]:
    """Continues a prompt that was just sent: first from its cached prefix, then from one that the base model left."""
    outputs = [sender.send(prompt, adapter)]
    if adapter:
        engine.forget_prefixes()
        sender.send(prompt, None)
        outputs.append(sender.send(prompt, adapter))
    return outputs


def _under_a_used_name(engine: ServingEngine, sender: _Sender, prompt: Prompt, adapter: str, other: str) -> Item:
    """Continues a prompt with the adapter loaded under the name of another, which has just answered that prompt."""
    engine.forget_prefixes()
    engine.unload(adapter)
    sender.send(prompt, other)
    engine.replace(other, adapter)
    output = sender.send(prompt, adapter)
    # Whatever the old weights left under that name must not reach a later measurement.
    engine.unload(adapter)
    return output
