"""Scores a server's rollouts with the trainer's model, and leaves that model as it was."""

import contextlib
import re
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity.live.server import Rollout

#: Some of a model's parameters, by their names.
Weights = dict[str, Any]
#: For each new token of some rollouts, the logprob of each of its candidates.
Logprobs = list[list[float]]

ADAPTER_PARAMETER = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_delta\.)")
MATRIX_B = re.compile(r"\.lora_(embedding_)?B\.")
#: So many earlier versions of a model's adapter are kept, beside the last one that its server was seen to have.
KEPT_VERSIONS = 2


@dataclass
class _History:
    """Copies of a model's adapter, on the CPU."""

    #: The newest is last.
    recent: list[Weights]
    served: Weights | None = None


_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()


class Policy:
    """A model with a LoRA adapter. Other weights are tried through `functional_call`, which writes to no parameter."""

    def __init__(self, model: Any) -> None:
        import torch

        is_wrapped = isinstance(model, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel))
        self._model = model.module if is_wrapped else model
        parameters = self._model.named_parameters()
        self._adapter = {name: weight for name, weight in parameters if ADAPTER_PARAMETER.search(name)}
        if not any(map(MATRIX_B.search, self._adapter)):
            raise ValueError("The model has no LoRA adapter. Give the model that peft returned, unmerged.")
        self._history = _histories.setdefault(self._model, _History([]))

    @property
    def dtype(self) -> str:
        """The dtype that the model computes in."""
        return str(self._model.get_input_embeddings().weight.dtype).removeprefix("torch.")

    def logprobs(self, rollouts: Sequence[Rollout], temperature: float, weights: Weights | None = None) -> Logprobs:
        """Returns the logprobs of the rollouts' candidates, with `weights` in the place of the model's own."""
        import torch

        device = self._model.get_input_embeddings().weight.device
        replaced = {name: weight.to(self._adapter[name]) for name, weight in (weights or {}).items()}
        logprobs = []
        with torch.no_grad(), self._without_dropout():
            for rollout in rollouts:
                ids = torch.tensor([rollout.prompt + rollout.new_ids[:-1]], device=device)
                inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
                logits = torch.func.functional_call(self._model, replaced, kwargs=inputs).logits
                rows = (logits[0, len(rollout.prompt) - 1 :].float() / temperature).log_softmax(-1)
                for row, candidates in zip(rows, rollout.candidates, strict=True):
                    logprobs.append(row[list(candidates)].tolist())
        return logprobs

    @contextlib.contextmanager
    def _without_dropout(self) -> Iterator[None]:
        """Puts every module into evaluation mode, and afterwards each back into its own."""
        import torch

        modes = [(module, module.training) for module in self._model.modules()]
        gpus = {weight.device for weight in self._adapter.values() if weight.device.type == "cuda"}
        try:
            for module, _ in modes:
                module.training = False
            # Some models draw a number in each layer even when they drop nothing.
            with torch.random.fork_rng(devices=list(gpus)):
                yield
        finally:
            for module, mode in modes:
                module.training = mode

    def scaled(self, factor: float) -> Weights:
        """Returns the weights with which the adapter has so many times its scale."""
        return {name: factor * weight.detach() for name, weight in self._adapter.items() if MATRIX_B.search(name)}

    def remember(self, *, served: bool = False) -> None:
        """Keeps a copy of the adapter as it is now. `served` says that the server has just been seen to have it."""
        recent = self._history.recent
        if not recent or not self._is_current(recent[-1]):
            recent.append({name: weight.detach().to("cpu", copy=True) for name, weight in self._adapter.items()})
            del recent[:-KEPT_VERSIONS]
        if served:
            self._history.served = recent[-1]

    def earlier_versions(self) -> list[Weights]:
        """Returns the copies that differ from the adapter as it is now, with the newest first."""
        versions = self._history.recent[::-1]
        served = self._history.served
        if served and not any(version is served for version in versions):
            versions.append(served)
        return [version for version in versions if self._fits(version) and not self._is_current(version)]

    def saved_in(self, folder: Path) -> Weights | None:
        """Returns the weights that peft saved in a folder, if they fit this model and are not its present ones."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            tensors = load_file(folder / "adapter_model.safetensors")
        except (OSError, SafetensorError):
            return None
        weights = {}
        for name in self._adapter:
            # A file's keys lack the adapter's name, which follows that of the matrix.
            key = re.sub(r"(\.lora_\w+)\.[^.]+", r"\1", name)
            if key in tensors:
                weights[name] = tensors[key]
        return weights if weights and self._fits(weights) and not self._is_current(weights) else None

    def _fits(self, weights: Weights) -> bool:
        return all(name in self._adapter and self._adapter[name].shape == weights[name].shape for name in weights)

    def _is_current(self, weights: Weights) -> bool:
        if not self._fits(weights):
            return False
        return all(self._adapter[name].equal(weight.to(self._adapter[name])) for name, weight in weights.items())
