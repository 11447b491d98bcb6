"""The ways in which a prompt can reach an engine, each of which must end as the prompt does alone."""

from __future__ import annotations

from typing import Any, cast

from lora_parity_harness.engines.base import Engine, Prompt, Server
from lora_parity_harness.protocol import Item
from lora_parity_harness.variations import decoy

#: The prompts that only keep the engine busy are cut to this many tokens.
STUB = 2
MOST_DECOYS = 16


def batches(
    engine: Engine, adapter: str | None, settings: dict[str, Any], prompts: list[list[int]], long: list[int], crowd: int
) -> Item:
    server = cast(Server, engine) if hasattr(engine, "slots") else None

    def send(ids: list[int], folder: str | None = adapter) -> Item:
        return engine.generate_together([(ids, folder)], settings)[0]

    def afresh(ids: list[int]) -> Item:
        if server:
            server.forget()
        return send(ids)

    def among(others: list[Prompt]) -> list[Item]:
        """The others are spread between the prompts, so that some prompts wait in the queue."""
        if server:
            server.forget()
        queue: list[Prompt] = []
        places = []
        for at, ids in enumerate(prompts):
            places.append(len(queue))
            queue += [(ids, adapter), *others[at :: len(prompts)]]
        outputs = engine.generate_together(queue, settings)
        return [outputs[place] for place in places]

    def stubs(folders: list[str | None]) -> list[Prompt]:
        return [(prompts[at % len(prompts)][-STUB:], folder) for at, folder in enumerate(folders)]

    alone = [afresh(ids) for ids in prompts]
    ways = {"repeated": [afresh(prompts[0])], "together": among([])}
    if server:
        ways["crowded"] = among(stubs([adapter] * crowd))
    if server and server.slots and adapter:
        decoys = [decoy(adapter, number) for number in range(min(server.slots, MOST_DECOYS))]
        ways["mixed"] = among(stubs([*decoys, None]))
    item = {way: list(zip(alone, outputs)) for way, outputs in ways.items()}
    if server is None:
        return item
    ids, single = (long, afresh(long)) if server.caches_prefixes else (prompts[0], alone[0])
    if server.caches_prefixes:
        # First from its own cached prefix, then from one that the base model left.
        item["cached"] = [(single, send(ids))]
    if server.caches_prefixes and adapter:
        server.forget()
        send(ids, None)
        item["cached"].append((single, send(ids)))
    if server.slots and adapter:
        server.forget()
        server.unload(adapter)
        send(ids, decoys[0])
        server.replace(decoys[0], adapter)
        item["reloaded"] = [(single, send(ids))]
        # Whatever the old weights left under that name must not reach a later measurement.
        server.unload(adapter)
    return item
