"""What a look at a merged checkpoint finds."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from lora_parity.models.exports import inspect_export
from support import lora


@pytest.fixture
def look(tmp_path):
    weights = lora.write_model(model := tmp_path / "model", dtype="bfloat16", eos_token_id=[2, 7])
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))

    def found(scale=1, dtype="float32", size=0.01, template="{{ messages }}\n", more=(), noise=0, **config):
        adapter = lora.write_adapter(tmp_path / "adapter", lora.linear_modules() | dict(more), {}, size=size)
        updates = {} if more else lora.updates_of(adapter, weights)
        (export := tmp_path / "export").mkdir()
        merged = {f"{name}.weight": own + scale * updates.get(name, 0) + noise for name, own in weights.items()}
        save_file({key: np.float32(own).astype(dtype) for key, own in merged.items()}, export / "model.safetensors")
        (export / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | config))
        if template:
            (export / "chat_template.jinja").write_text(template)
        return {problem.code: problem.fields for problem in inspect_export(export, model, adapter, (model, export))}

    return found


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
def test_each_fault_is_named(look, how, expected):
    assert look(**how) == expected


@pytest.mark.parametrize(("size", "low", "high"), [(1e-7, 1, 1), (3e-4, 0.3, 0.7), (0.1, 0, 0.01)])
def test_the_share_that_is_rounded_away_is_told_from_a_merge_that_never_was(look, size, low, high):
    found = look(dtype="bfloat16", size=size)
    assert list(found) == ["merge_rounded"]
    assert low <= found["merge_rounded"]["share"] <= high
