"""A request must reach the harness as the orchestrator made it."""

import random

import pytest

from lora_parity_harness import requests
from lora_parity_harness.requests import Batch, Choices, Draws, Media, Prompt, Request, TracedPrompt, read_request


def text(rng):
    return "".join(rng.choices('ab \n"\\é語🙂', k=rng.randrange(8)))


def ids(rng):
    return rng.choices(range(200_000), k=rng.randrange(6))


def prompt(rng):
    return Prompt(ids(rng), tuple(Media("image/png", text(rng)) for _ in range(rng.randrange(3))))


def text_or_chat(rng):
    messages = [{"role": "user", "content": text(rng)}]
    return rng.choice([text(rng), messages, {"messages": messages, "tools": [{"name": text(rng)}]}])


RANDOM_INPUTS = {
    requests.TokenizeRequest: text_or_chat,
    requests.DecodeRequest: ids,
    requests.ScoreRequest: prompt,
    requests.NextTokenRequest: prompt,
    requests.GenerateRequest: prompt,
    requests.BatchRequest: lambda rng: Batch([prompt(rng), prompt(rng)], prompt(rng), rng.randrange(9)),
    requests.SwapRequest: lambda rng: requests.Swap([prompt(rng), prompt(rng)]),
    requests.SampleRequest: lambda rng: Draws(prompt(rng), rng.randrange(99), rng.randrange(3)),
    requests.ChooseRequest: lambda rng: Choices(text_or_chat(rng), [text(rng), text(rng)]),
    requests.TraceRequest: lambda rng: TracedPrompt(prompt(rng), ids(rng)),
}


def test_every_kind_of_request_is_tried():
    classes = [value for value in vars(requests).values() if isinstance(value, type)]
    assert {kind for kind in classes if Request in kind.__mro__ and "measurement" in vars(kind)} == set(RANDOM_INPUTS)


@pytest.mark.parametrize("kind", RANDOM_INPUTS)
def test_a_request_is_read_as_it_was_written(kind):
    rng = random.Random(0)
    for _ in range(50):
        inputs = [RANDOM_INPUTS[kind](rng) for _ in range(rng.randrange(4))]
        adapter = rng.choice([None, text(rng)])
        request = kind(inputs, adapter, {"temperature": rng.random()}, {"target_modules": [text(rng)]})
        assert read_request(request.to_text()) == request
