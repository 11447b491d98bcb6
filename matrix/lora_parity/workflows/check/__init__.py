"""Gives a verdict on one adapter, with no spec: from its files and the published tables, or by measuring it."""

import os
from collections.abc import Sequence
from typing import Literal, overload

from lora_parity.core.cache import Cache
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.files import PathArgument, user_path
from lora_parity.models.fetch import Sources
from lora_parity.results.model import Matrix
from lora_parity.workflows.check.adapter import GivenAdapter
from lora_parity.workflows.check.options import CheckOptions
from lora_parity.workflows.check.quick_look import QuickLook, quick_look
from lora_parity.workflows.check.running import measure
from lora_parity.workflows.check.subject_choice import SubjectChoice


@overload
def check(
    adapter: PathArgument,
    *,
    quick: Literal[False] = ...,
    model: PathArgument | None = ...,
    engines: Sequence[str] = ...,
    pythons: Sequence[PathArgument] = ...,
    images: Sequence[str] = ...,
    cases: PathArgument | None = ...,
    out: PathArgument = ...,
    device: str | None = ...,
    runtime: str | None = ...,
    miniature: bool = ...,
    listener: Listener | None = ...,
) -> Matrix: ...


@overload
def check(
    adapter: PathArgument,
    *,
    quick: Literal[True],
    model: PathArgument | None = ...,
    engines: Sequence[str] = ...,
    pythons: Sequence[PathArgument] = ...,
    images: Sequence[str] = ...,
    cases: PathArgument | None = ...,
    out: PathArgument = ...,
    device: str | None = ...,
    runtime: str | None = ...,
    miniature: bool = ...,
    listener: Listener | None = ...,
) -> QuickLook: ...


@overload
def check(
    adapter: PathArgument,
    *,
    quick: bool,
    model: PathArgument | None = ...,
    engines: Sequence[str] = ...,
    pythons: Sequence[PathArgument] = ...,
    images: Sequence[str] = ...,
    cases: PathArgument | None = ...,
    out: PathArgument = ...,
    device: str | None = ...,
    runtime: str | None = ...,
    miniature: bool = ...,
    listener: Listener | None = ...,
) -> Matrix | QuickLook: ...


def check(
    adapter: PathArgument,
    *,
    quick: bool = False,
    model: PathArgument | None = None,
    engines: Sequence[str] = (),
    pythons: Sequence[PathArgument] = (),
    images: Sequence[str] = (),
    cases: PathArgument | None = None,
    out: PathArgument = "lora-parity-results/check",
    device: str | None = None,
    runtime: str | None = None,
    miniature: bool = False,
    listener: Listener | None = None,
) -> Matrix | QuickLook:
    """Writes a spec for the adapter into `out`, runs it, and returns its Matrix.

    With `quick`, nothing is written or run, and it returns a dict of what is known without measuring.
    """
    options = CheckOptions(
        adapter=os.fspath(adapter),
        quick=quick,
        model=os.fspath(model) if model else None,
        engines=tuple(engines),
        pythons=tuple(os.fspath(path) for path in pythons),
        images=tuple(images),
        cases=user_path(cases) if cases else None,
        out=user_path(out),
        device=device,
        runtime=runtime,
        subject=SubjectChoice(miniature),
    )
    return _check(options, listener or LogListener())


def _check(options: CheckOptions, listener: Listener) -> Matrix | QuickLook:
    cache = Cache.default()
    sources = Sources(cache, listener)
    adapter = GivenAdapter.fetch(options.adapter, sources)
    if options.quick:
        return quick_look(options, adapter, sources)
    return measure(options, adapter, sources, cache, listener)
