"""Each measurement, in terms of what an engine can do. `protocol` describes the inputs and the items."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from lora_parity_harness.engines.base import Lacking, LoadedEngine, Prompt, Server
from lora_parity_harness.model_files import file_ids
from lora_parity_harness.protocol import ONLY_PART, Item, Setup
from lora_parity_harness.requests import AnyRequest
from lora_parity_harness.shimmed import SETUP_VARIABLE
from lora_parity_harness.tracing import trace
from lora_parity_harness.variations import changed, decoy, only_part

#: The prompts that only keep the engine busy are cut to this many tokens.
STUB = 2
MOST_DECOYS = 16


def batches(
    engine: LoadedEngine,
    adapter: str | None,
    settings: dict[str, Any],
    prompts: list[list[int]],
    long: list[int],
    crowd: int,
) -> Item:
    """The ways in which a prompt can reach an engine, each of which must end as the prompt does alone."""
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


#: Tokens in one forward pass while scoring, padding included. It bounds the memory that the logits take.
SCORED_AT_ONCE = 1024
#: Groups start anew after this many sequences, so a request for the first ones alone is rounded alike.
GROUP_SPAN = 16


def scoring_groups(sequences: list[list[int]]) -> Iterator[list[list[int]]]:
    """In order. A sequence that comes twice is meant to be computed twice, so it never shares a group with itself."""
    group: list[list[int]] = []
    for at, ids in enumerate(sequences):
        padded = max(map(len, [ids, *group])) * (len(group) + 1)
        if group and (padded > SCORED_AT_ONCE or ids in group or at % GROUP_SPAN == 0):
            yield group
            group = []
        group.append(ids)
    if group:
        yield group


def _with_part(engine: LoadedEngine, setup: Setup, request: AnyRequest) -> Iterator[Item]:
    """There are many parts, each as large as the adapter, so none is kept."""
    if not importlib.util.find_spec("safetensors"):
        raise Lacking("taking an adapter apart needs safetensors")
    with only_part(str(request.adapter), **request.changes[ONLY_PART]) as folder:
        yield from measure(engine, setup, dataclasses.replace(request, adapter=folder, changes={}))
        if getattr(engine, "slots", 0):
            cast(Server, engine).unload(folder)


def measure(engine: LoadedEngine, setup: Setup, request: AnyRequest) -> Iterator[Item]:
    adapter, settings = request.adapter, request.generation
    if ONLY_PART in request.changes:
        yield from _with_part(engine, setup, request)
        return
    if adapter and request.changes:
        adapter = changed(adapter, request.changes)
    if reason := getattr(engine, "lacks", {}).get(request.measurement):
        raise Lacking(reason)
    if request.measurement not in ("tokenize", "decode"):
        engine.use_adapter(adapter)
    size = setup.settings.get("batch_size", 1)
    batched = size > 1 and (settings.get("num_beams", 1) == 1 or getattr(engine, "batches_beams", False))
    if request.measurement == "generate" and batched:
        for start in range(0, len(request.inputs), size):
            items = engine.generate_together(
                [(prompt.ids, adapter) for prompt in request.inputs[start : start + size]], settings
            )
            yield from ({"text": engine.decode(item["ids"]), **item} for item in items)
        return
    if request.measurement == "score" and getattr(engine, "scores_together", False):
        for group in scoring_groups([prompt.ids for prompt in request.inputs]):
            scores = cast(Any, engine).score_together(group)
            yield from ({"ids": ids, **item} for ids, item in zip(group, scores))
        return
    for value in request.inputs:
        if request.measurement == "tokenize":
            ids = engine.tokenize(value)
            yield {"ids": ids, "spell": engine.spell(ids), "file_ids": file_ids(setup.tokenizer, value)}
        elif request.measurement == "decode":
            yield {"text": engine.decode(value)}
        elif request.measurement == "score":
            yield {"ids": value.ids, **engine.score(value.ids)}
        elif request.measurement == "next":
            yield {
                "ids": value.ids,
                "next": next(iter(engine.generate(value.ids, {"max_new_tokens": 1}).get("top", ())), []),
            }
        elif request.measurement == "batch":
            yield batches(
                engine, adapter, settings, [prompt.ids for prompt in value.prompts], value.long.ids, value.crowd
            )
        elif request.measurement == "sample":
            counts = Counter(engine.sample(value.prompt.ids, settings, value.count))
            yield {"ids": value.prompt.ids, "counts": counts.most_common()}
        elif request.measurement == "choose":
            yield choose(engine, value.question, value.choices)
        elif request.measurement == "trace":
            yield trace(Path(os.environ[SETUP_VARIABLE]).parent, engine.score, value.prompt.ids, value.positions)
        else:
            item = engine.generate(value.ids, settings)
            yield {"text": engine.decode(item["ids"]), **item}


def choose(engine: LoadedEngine, prompt: Any, choices: list[str]) -> Item:
    """Sums each choice's logprobs, from the first token that is not the prompt's in all of them."""
    context = engine.tokenize(prompt)
    if isinstance(prompt, str):
        spaced = (choice if prompt[-1].isspace() or choice[0].isspace() else f" {choice}" for choice in choices)
        wholes = [engine.tokenize(prompt + choice) for choice in spaced]
    else:
        wholes = [context + engine.encode(choice) for choice in choices]
    columns = list(zip(context, *wholes))
    shared = next((at for at, column in enumerate(columns) if len(set(column)) > 1), len(columns))
    tails = [engine.score(whole)["logprobs"][max(shared - 1, 0) :] for whole in wholes]
    sums = [None if None in tail else round(sum(tail), 7) for tail in tails]
    finite = [total for total in sums if total is not None]
    return {"logprobs": sums, "text": choices[sums.index(max(finite))] if len(finite) == len(sums) else ""}


def pieces(engine: LoadedEngine, items: list[Item]) -> dict[str, str]:
    ids = {token for item in items for token in item.get("ids", ())}
    ids |= {token for item in items for top in item.get("top", ()) for token, _ in top}
    ids |= {token for item in items for token, _ in item.get("counts", ())}
    found = {}
    for token in sorted(ids):
        # A model can have more ids than its tokenizer, and a slow tokenizer raises on those.
        with contextlib.suppress(IndexError, KeyError, TypeError):
            found[str(token)] = engine.spell([token])
    return found
