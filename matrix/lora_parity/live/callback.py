"""Has transformers' `Trainer` compare its model with a server every few steps."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from transformers import TrainerCallback

from lora_parity.live.comparing import LivePrompt, compare, remember
from lora_parity.live.server import ServerError
from lora_parity.live.verdict import LiveVerdict

log = logging.getLogger("lora_parity.live")
#: The name of each logged figure starts with this.
PREFIX = "parity/"


class ParityCallback(TrainerCallback):  # type: ignore[misc]
    """Calls `compare` in every `every`th step, logs its figures, and warns if the server differs.

    It does so just before the optimiser changes the weights. Whether a trainer syncs after a step or before the next
    one's rollouts, the server should have them by then.

    `served_as` may be a function, for a name that changes. With a `trainer`, the figures go through its `log`, and so
    to TensorBoard and the like. Further keywords are passed to `compare`.
    """

    def __init__(
        self,
        *,
        url: str,
        served_as: str | Callable[[], str],
        prompts: Sequence[LivePrompt],
        every: int = 50,
        tokenizer: Any = None,
        trainer: Any = None,
        **keywords: Any,
    ) -> None:
        if every < 1:
            raise ValueError("`every` must be at least 1.")
        if not hasattr(TrainerCallback, "on_pre_optimizer_step"):
            raise RuntimeError("ParityCallback needs transformers 4.46 or later. Call `compare` yourself.")
        self._served_as = served_as
        self._every = every
        self._tokenizer = tokenizer
        self._trainer = trainer
        self._keywords = {"url": url, "prompts": prompts, **keywords}
        #: The verdict of each step in which it has compared.
        self.verdicts: dict[int, LiveVerdict] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """Says at once what would otherwise fail, or hang, after many steps."""
        self._tokenizer = self._tokenizer or objects.get("processing_class")
        if self._tokenizer is None:
            raise ValueError("ParityCallback needs a `tokenizer`, since the trainer has no `processing_class`.")
        parameters = objects["model"].parameters()
        if getattr(args, "fsdp", None) or any(_is_sharded(parameter) for parameter in parameters):
            raise ValueError("ParityCallback needs the whole model in one process, and so no FSDP or ZeRO-3.")
        if args.bf16 or args.fp16:
            # Under autocast, the trainer rounds as a server in that dtype would.
            self._keywords.setdefault("server_dtype", "bfloat16" if args.bf16 else "float16")

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if not state.is_world_process_zero:
            return
        step = state.global_step + 1
        if step % self._every == 0:
            self._compare(objects["model"], state, step)
        elif (step + 1) % self._every == 0:
            # If the next sync is skipped, these are the weights that the server keeps.
            remember(objects["model"])

    def _compare(self, model: Any, state: Any, step: int) -> None:
        served_as = self._served_as() if callable(self._served_as) else self._served_as
        try:
            verdict = compare(model, self._tokenizer, served_as=served_as, **self._keywords)
        except ServerError as error:
            log.warning("Step %d: the server was not compared with the model. %s", step, error)
            return
        self.verdicts[step] = verdict
        log.log(logging.WARNING if verdict.status == "differs" else logging.INFO, "Step %d: %s", step, verdict)

        figures = {PREFIX + name: value for name, value in verdict.figures.items()}
        figures[f"{PREFIX}differs"] = float(verdict.status == "differs")
        if self._trainer:
            self._trainer.log(figures)
        else:
            state.log_history.append({**figures, "step": step})


def _is_sharded(parameter: Any) -> bool:
    """Returns whether DeepSpeed or torch has spread a parameter over several processes."""
    return hasattr(parameter, "ds_id") or hasattr(parameter, "device_mesh")
