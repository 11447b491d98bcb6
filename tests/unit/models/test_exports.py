"""Each fault of a merged checkpoint is named, and a right one has none."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from lora_parity.models.exports import inspect_export
from support import lora


@pytest.fixture
def problems_of_export(tmp_path):
    """Gives a function that merges an adapter as it is told to, and returns the fields of each problem by its code."""
    model = tmp_path / "model"
    weights = lora.write_model(model, dtype="bfloat16", eos_token_id=[2, 7])
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))

    def call(scale=1, dtype="float32", size=0.01, template="{{ messages }}\n", more=(), noise=0, **config):
        adapter = lora.write_adapter(tmp_path / "adapter", lora.linear_modules() | dict(more), {}, size=size)
        updates = {} if more else lora.updates_of(adapter, weights)
        merged = {}
        for name, weight in weights.items():
            values = weight + scale * updates.get(name, 0) + noise
            merged[f"{name}.weight"] = np.float32(values).astype(dtype)
        export = tmp_path / "export"
        export.mkdir()
        save_file(merged, export / "model.safetensors")
        model_config = json.loads((model / "config.json").read_text())
        (export / "config.json").write_text(json.dumps(model_config | config))
        if template:
            (export / "chat_template.jinja").write_text(template)
        return {problem.code: problem.fields for problem in inspect_export(export, model, adapter, (model, export))}

    return call


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({}, {}),
        ({"scale": 0}, {"merge_missing": {}}),
        ({"scale": 0, "dtype": "bfloat16"}, {"merge_missing": {}}),
        ({"scale": 2, "dtype": "bfloat16"}, {"merge_twice": {}}),
        ({"scale": 0.35}, {"merge_scaled": {"factor": 0.35}}),
        ({"template": None}, {"merge_template": {}}),
        ({"eos_token_id": 2}, {"merge_stop_token": {"stops": [7]}}),
        ({"tie_word_embeddings": False}, {"merge_head_lost": {}}),
        ({"more": {"lm_head": (lora.TOKENS, lora.HIDDEN)}}, {"merge_head_tied": {}, "merge_missing": {}}),
        # Weights that no scale explains get no cause.
        ({"scale": 0, "noise": 0.1}, {}),
    ],
)
def test_each_fault_is_named(problems_of_export, how, expected):
    assert problems_of_export(**how) == expected


@pytest.mark.parametrize(("size", "low", "high"), [(1e-7, 1, 1), (3e-4, 0.3, 0.7), (0.1, 0, 0.01)])
def test_the_share_that_is_rounded_away_is_told_from_a_merge_that_never_was(problems_of_export, size, low, high):
    problems = problems_of_export(dtype="bfloat16", size=size)
    assert list(problems) == ["merge_rounded"]
    assert low <= problems["merge_rounded"]["share"] <= high
