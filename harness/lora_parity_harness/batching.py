"""Sends prompts to an engine in each way that they can reach it. Every way must end as the prompt does alone."""

from __future__ import annotations

import json
import math
from typing import Any

from lora_parity_harness.decoys import decoy
from lora_parity_harness.engines.base import LoadedEngine, RoutedPrompt, ServingEngine
from lora_parity_harness.protocol import Item, ItemPairs, TopTokens
from lora_parity_harness.requests import Batch, Prompt

#: The prompts that only keep the engine busy are cut to this many tokens.
FILLER_TOKENS = 2
#: There is a decoy for each slot, within these limits. The first has another rank, and the second other targets.
LEAST_DECOYS = 2
MOST_DECOYS = 16
#: So many of the prompts are sent to every adapter at once.
MIXED_PROMPTS = 2


class _Sender:
    """Has an engine continue prompts, always with the same settings."""

    def __init__(self, engine: LoadedEngine, adapter: str | None, settings: dict[str, Any]) -> None:
        self._engine = engine
        self._adapter = adapter
        self._settings = settings
        #: What each prompt gave alone, by its ids and its adapter.
        self._first_outputs: dict[tuple[tuple[int, ...], str | None], Item] = {}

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

    def first_alone(self, routed: RoutedPrompt) -> Item:
        """Returns what a prompt gives alone with any adapter. The engine is asked only once for each."""
        key = tuple(routed.prompt.ids), routed.adapter
        if key not in self._first_outputs:
            self._forget_prefixes()
            self._first_outputs[key] = self.send(*routed)
        return self._first_outputs[key]

    def paired(self, queue: list[RoutedPrompt]) -> ItemPairs:
        """Continues the prompts in one call, and returns for each its output alone and its output there."""
        alone = [self.first_alone(routed) for routed in queue]
        self._forget_prefixes()
        return list(zip(alone, self._engine.generate_together(queue, self._settings)))


def try_each_way(engine: LoadedEngine, adapter: str | None, settings: dict[str, Any], batch: Batch) -> Item:
    """Returns an item with a key for each way that the engine has. It pairs the outputs alone with that way's."""
    sender = _Sender(engine, adapter, settings)
    prompts = batch.prompts
    with_adapter = [RoutedPrompt(prompt, adapter) for prompt in prompts]
    first_output = sender.first_alone(with_adapter[0])

    item: Item = {}
    item["repeated"] = [(first_output, sender.alone(prompts[0]))]
    item["together"] = sender.paired(with_adapter)
    if not isinstance(engine, ServingEngine):
        return item

    item["crowded"] = _distinct(sender.paired(_in_a_crowd(with_adapter, batch.crowd)))
    decoys: list[str] = []
    if engine.slots and adapter:
        decoys = [decoy(adapter, number) for number in range(min(max(engine.slots, LEAST_DECOYS), MOST_DECOYS))]
        item.update(_among_other_adapters(sender, prompts[:MIXED_PROMPTS], [adapter, *decoys]))

    prompt = prompts[0]
    expected = first_output
    if engine.caches_prefixes:
        prompt = batch.long
        expected = sender.alone(prompt)
        item["cached"] = [(expected, output) for output in _from_cached_prefixes(engine, sender, prompt, adapter)]
    if adapter and decoys:
        item["reloaded"] = [(expected, _under_a_used_name(engine, sender, prompt, adapter, decoys[0]))]
    return item


def _in_a_crowd(with_adapter: list[RoutedPrompt], crowd: int) -> list[RoutedPrompt]:
    """Returns the prompts with about `crowd` short ones between them, so that some have to wait in the queue."""
    queue = []
    for prompt, adapter in with_adapter:
        # A negative id stands for an image.
        text_ids = [token for token in prompt.ids if token >= 0]
        filler = RoutedPrompt(Prompt(text_ids[:FILLER_TOKENS]), adapter)
        queue += [RoutedPrompt(prompt, adapter)] + [filler] * math.ceil(crowd / len(with_adapter))
    return queue


def _distinct(pairs: ItemPairs) -> ItemPairs:
    """Returns the pairs without those that repeat an earlier one."""
    return list({json.dumps(pair): pair for pair in pairs}.values())


def _among_other_adapters(sender: _Sender, prompts: list[Prompt], adapters: list[str]) -> Item:
    """Sends each prompt to each of the adapters in one call, with requests for the base model between them."""
    queue = []
    for prompt in prompts:
        for adapter in adapters:
            queue += [RoutedPrompt(prompt, adapter), RoutedPrompt(prompt, None)]

    item: Item = {"mixed": [], "unadapted": [], "neighbours": []}
    for routed, pair in zip(queue, sender.paired(queue)):
        if routed.adapter:
            item["mixed"].append(pair)
            continue
        item["unadapted"].append(pair)
        first_tokens: list[TopTokens] = []
        for adapter in adapters:
            first_tokens += sender.first_alone(RoutedPrompt(routed.prompt, adapter)).get("top", [])[:1]
        item["neighbours"].append(first_tokens)
    return item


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
