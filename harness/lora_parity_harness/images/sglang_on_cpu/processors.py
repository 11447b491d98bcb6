"""Has SGLang find its own processors for Qwen's models on a CPU.

Their module imports every model that they serve. One of those looks up CPU kernels that are not installed, and that
only it would call. So those kernels are given names that fail when they are called, and the import is tried again.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any, NoReturn

import sglang
import torch
from sglang.srt.managers.multimodal_processor import import_processors


def _absent(name: str, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"SGLang's CPU kernel {name} is not installed")


_source = Path(sglang.__file__).with_name("srt").joinpath("models/qwen3_5.py").read_text("utf-8")
for _name in re.findall(r"torch\.ops\.sgl_kernel\.(\w+_cpu)\b", _source):
    setattr(torch.ops.sgl_kernel, _name, functools.partial(_absent, _name))
import_processors("sglang.srt.multimodal.processors")
