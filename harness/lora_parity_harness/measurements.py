"""Answers each kind of request in terms of what an engine can do. `requests` describes the inputs and the items."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from lora_parity_harness import requests
from lora_parity_harness.batching import try_each_way
from lora_parity_harness.engines.base import Lacking, LoadedEngine, Refusal, RoutedPrompt, ServingEngine
from lora_parity_harness.engines.generation import uses_beams
from lora_parity_harness.engines.recording import DECIMALS
from lora_parity_harness.model_files import file_ids, model_config
from lora_parity_harness.protocol import ONLY_PART, BatchWay, Item, Mailbox, Setup
from lora_parity_harness.requests import AnyRequest, Choices, Draws, Prompt, TextOrChat, TracedPrompt
from lora_parity_harness.shimmed import SETUP_VARIABLE
from lora_parity_harness.swapping import answers_of_trainer, try_each_swap
from lora_parity_harness.tracing import trace
from lora_parity_harness.variations import changed, only_part

#: The most tokens in one forward pass while scoring, padding included. It bounds the memory that the logits take.
SCORED_AT_ONCE = 1024
#: Groups start anew after this many prompts, so that a request for the first ones alone is rounded alike.
GROUP_SPAN = 16


def measure(engine: LoadedEngine, setup: Setup, request: AnyRequest) -> Iterator[Item]:
    """Yields an item for each of the request's inputs, as soon as it is measured."""
    _refuse_if_lacking(engine, request)
    if ONLY_PART in request.changes:
        yield from _measure_part(engine, setup, request)
        return
    if request.adapter and request.changes:
        request = dataclasses.replace(request, adapter=changed(request.adapter, request.changes), changes={})
    if not isinstance(request, (requests.TokenizeRequest, requests.DecodeRequest)):
        engine.use_adapter(request.adapter)
        _refuse_unknown_ids(engine, setup, request)
    yield from _items(engine, setup, request)


def _refuse_if_lacking(engine: LoadedEngine, request: AnyRequest) -> None:
    """Refuses a request of a kind that the engine can't answer, or with media that it can't read."""
    reason = engine.lacks.get(type(request))
    if reason:
        raise Lacking(reason)
    if not engine.takes_media and any(prompt.media for prompt in _prompts_in(request)):
        raise Lacking("this engine is given only text, and a prompt has media")


def _refuse_unknown_ids(engine: LoadedEngine, setup: Setup, request: AnyRequest) -> None:
    """Refuses ids that only the trainer's tokenizer has. A serving engine can't grow its embeddings, and would die."""
    if not isinstance(engine, ServingEngine):
        return
    size = model_config(setup.model).get("vocab_size")
    highest_id = max((max(prompt.ids, default=0) for prompt in _prompts_in(request)), default=0)
    if isinstance(size, int) and highest_id >= size:
        reason = f"the prompt has the token id {highest_id}, and the model's vocabulary ends at {size - 1}"
        # That the base model can't score the adapter's tokens is no fault of anyone's.
        raise Refusal(reason) if request.adapter else Lacking(reason)


def _prompts_in(request: AnyRequest) -> Iterator[Prompt]:
    for value in request.inputs:
        if isinstance(value, Prompt):
            yield value
        elif isinstance(value, (Draws, TracedPrompt)):
            yield value.prompt
        elif isinstance(value, requests.Batch):
            yield from value.prompts
            yield value.long
        elif isinstance(value, requests.Swap):
            yield from value.prompts


def _measure_part(engine: LoadedEngine, setup: Setup, request: AnyRequest) -> Iterator[Item]:
    """Measures with one part of the adapter. There are many parts, each as large as the adapter, so none is kept."""
    if not importlib.util.find_spec("safetensors"):
        raise Lacking("taking an adapter apart needs safetensors")
    with only_part(str(request.adapter), **request.changes[ONLY_PART]) as folder:
        yield from measure(engine, setup, dataclasses.replace(request, adapter=folder, changes={}))
        if isinstance(engine, ServingEngine) and engine.slots:
            engine.unload(folder)


def _items(engine: LoadedEngine, setup: Setup, request: AnyRequest) -> Iterator[Item]:
    """Returns a request's items, each measured when it is asked for. The engine has the right adapter by now."""
    if isinstance(request, requests.TokenizeRequest):
        return (_tokenize(engine, setup.tokenizer, prompt) for prompt in request.inputs)
    if isinstance(request, requests.DecodeRequest):
        return (_decode(engine, ids) for ids in request.inputs)
    if isinstance(request, requests.ScoreRequest):
        return _score_all(engine, request.inputs)
    if isinstance(request, requests.NextTokenRequest):
        return (_next_token(engine, prompt) for prompt in request.inputs)
    if isinstance(request, requests.GenerateRequest):
        return _generate_all(engine, request, setup.settings.get("batch_size", 1))
    if isinstance(request, requests.BatchRequest):
        return (try_each_way(engine, request.adapter, request.generation, batch) for batch in request.inputs)
    if isinstance(request, requests.SwapRequest):
        return (_swap(engine, request.adapter, swap.prompts) for swap in request.inputs)
    if isinstance(request, requests.SampleRequest):
        return (_sample(engine, draws, request.generation) for draws in request.inputs)
    if isinstance(request, requests.ChooseRequest):
        return (choose(engine, choices) for choices in request.inputs)
    if isinstance(request, requests.TraceRequest):
        return (_trace(engine, traced) for traced in request.inputs)
    raise TypeError(f"there is no measurement for a {type(request).__name__}")


def _tokenize(engine: LoadedEngine, tokenizer_folder: str, prompt: TextOrChat) -> Item:
    ids = engine.tokenize(prompt)
    return {"ids": ids, "spell": engine.spell(ids), "file_ids": file_ids(tokenizer_folder, prompt)}


def _decode(engine: LoadedEngine, ids: list[int]) -> Item:
    return {"text": engine.decode(ids)}


def _score_all(engine: LoadedEngine, prompts: Sequence[Prompt]) -> Iterator[Item]:
    if not engine.scores_together:
        for prompt in prompts:
            yield {"ids": prompt.ids, **engine.score(prompt)}
        return
    for group in scoring_groups(prompts):
        for prompt, scores in zip(group, engine.score_together(group)):
            yield {"ids": prompt.ids, **scores}


def scoring_groups(prompts: Sequence[Prompt]) -> Iterator[list[Prompt]]:
    """Yields the prompts in their order, in groups that fit into one forward pass.

    A prompt that comes twice is meant to be computed twice, so it never shares a group with itself.
    """
    group: list[Prompt] = []
    for index, prompt in enumerate(prompts):
        width = max(len(member.ids) for member in [prompt, *group])
        padded_tokens = width * (len(group) + 1)
        if group and (padded_tokens > SCORED_AT_ONCE or prompt in group or index % GROUP_SPAN == 0):
            yield group
            group = []
        group.append(prompt)
    if group:
        yield group


def _next_token(engine: LoadedEngine, prompt: Prompt) -> Item:
    top = engine.generate(prompt, {"max_new_tokens": 1}).get("top")
    return {"ids": prompt.ids, "next": top[0] if top else []}


def _generate_all(engine: LoadedEngine, request: requests.GenerateRequest, batch_size: int) -> Iterator[Item]:
    settings = request.generation
    in_batches = batch_size > 1 and (engine.batches_beams or not uses_beams(settings))
    if not in_batches:
        for prompt in request.inputs:
            yield _with_text(engine, engine.generate(prompt, settings))
        return
    for first in range(0, len(request.inputs), batch_size):
        batch = [RoutedPrompt(prompt, request.adapter) for prompt in request.inputs[first : first + batch_size]]
        for output in engine.generate_together(batch, settings):
            yield _with_text(engine, output)


def _with_text(engine: LoadedEngine, output: Item) -> Item:
    """Returns what was generated with the text of its ids, unless the engine gave a text itself."""
    return {"text": engine.decode(output["ids"]), **output}


def _sample(engine: LoadedEngine, draws: Draws, settings: dict[str, Any]) -> Item:
    counts = Counter(engine.sample(draws.prompt, settings, draws.count))
    return {"ids": draws.prompt.ids, "counts": counts.most_common()}


def _swap(engine: LoadedEngine, adapter: str | None, prompts: list[Prompt]) -> Item:
    if adapter is None:
        raise Lacking("there is no adapter to replace")
    if engine.keeps_prefixes_by_hand:
        return {"swap": answers_of_trainer(engine, adapter, prompts)}
    return {"swap": try_each_swap(engine, adapter, prompts, _mailbox())}


def _trace(engine: LoadedEngine, traced: TracedPrompt) -> Item:
    return trace(_mailbox().folder, engine.score, traced.prompt, traced.positions)


def _mailbox() -> Mailbox:
    return Mailbox(Path(os.environ[SETUP_VARIABLE]).parent)


def choose(engine: LoadedEngine, task: Choices) -> Item:
    """Returns the logprob of each choice, and the text of the likeliest. That is empty if any logprob is not finite.

    A choice's logprob is the sum over its tokens, from the first that is not the question's in all of the choices.
    """
    question = task.question
    question_ids = engine.tokenize(question)
    if isinstance(question, str):
        sequences = [engine.tokenize(_joined(question, choice)) for choice in task.choices]
    else:
        sequences = [question_ids + engine.encode(choice) for choice in task.choices]

    # The first token has no logprob, so each other token's is one place earlier.
    first_logprob = max(_shared_length([question_ids, *sequences]) - 1, 0)
    totals = [_total(engine.score(Prompt(ids))["logprobs"][first_logprob:]) for ids in sequences]
    finite_totals = [total for total in totals if total is not None]
    if len(finite_totals) < len(totals):
        return {"logprobs": totals, "text": ""}
    return {"logprobs": totals, "text": task.choices[totals.index(max(finite_totals))]}


def _joined(question: str, choice: str) -> str:
    """Returns the question followed by the choice, with a space between them if neither brings one."""
    if question[-1].isspace() or choice[0].isspace():
        return question + choice
    return f"{question} {choice}"


def _shared_length(sequences: list[list[int]]) -> int:
    """Returns the number of tokens with which all of the sequences start alike."""
    length = 0
    for tokens in zip(*sequences):
        if len(set(tokens)) > 1:
            break
        length += 1
    return length


def _total(logprobs: list[float | None]) -> float | None:
    """Returns the sum of the logprobs, or None if one of them is not finite."""
    finite = [logprob for logprob in logprobs if logprob is not None]
    if len(finite) < len(logprobs):
        return None
    return round(sum(finite), DECIMALS)


def pieces(engine: LoadedEngine, items: list[Item]) -> dict[str, str]:
    """Returns the text of each token id in the items, for `Record.pieces`."""
    ids: set[int] = set()
    for item in _with_their_pairs(items):
        ids.update(item.get("ids", ()))
        ids.update(token for token, _ in item.get("counts", ()))
        for top in item.get("top", ()):
            ids.update(token for token, _ in top)
    texts = {}
    for token in sorted(ids):
        # A model can have more ids than its tokenizer, and a slow tokenizer raises on those.
        with contextlib.suppress(IndexError, KeyError, TypeError):
            texts[str(token)] = engine.spell([token])
    return texts


def _with_their_pairs(items: list[Item]) -> Iterator[Item]:
    """Yields the items, and the outputs that those of `batch` hold in pairs."""
    ways: tuple[BatchWay, ...] = get_args(BatchWay)
    for item in items:
        yield item
        for way in ways:
            for pair in item.get(way, ()):
                yield from pair
