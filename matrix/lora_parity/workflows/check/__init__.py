"""Says whether a server answers as an adapter's trainer did: from the files and the command, or by measuring."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, overload

from typing_extensions import Unpack

from lora_parity.core.cache import Cache
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.files import PathArgument, user_path
from lora_parity.models.fetch import Sources
from lora_parity.reports.quick import quick_text
from lora_parity.results.model import Matrix
from lora_parity.spec.quantised import TrainedOn
from lora_parity.workflows.check.adapter import GivenAdapter
from lora_parity.workflows.check.case_options import CaseOptions
from lora_parity.workflows.check.options import CheckOptions, ServerOptions, refuse_unused
from lora_parity.workflows.check.quick_look import QuickLook, quick_look
from lora_parity.workflows.check.running import measure
from lora_parity.workflows.check.subject_choice import SubjectChoice


class CheckKeywords(TypedDict, total=False):
    """The keywords of `check` other than `quick`, for its overloads."""

    model: PathArgument | None
    trained_on: str | None
    serve: str | None
    url: str | None
    served_as: str | None
    api_key_variable: str | None
    template_options: Mapping[str, Any] | None
    send_template_options: bool
    swap: bool
    engines: Sequence[str]
    pythons: Sequence[PathArgument]
    images: Sequence[str]
    programs: Sequence[PathArgument]
    export: PathArgument | None
    quantizations: Sequence[str]
    cases: PathArgument | None
    columns: Sequence[str]
    template: str | None
    encoding: str | None
    out: PathArgument | None
    device: str | None
    runtime: str | None
    miniature: bool
    listener: Listener | None


@overload
def check(adapter: PathArgument, *, quick: Literal[False] = ..., **keywords: Unpack[CheckKeywords]) -> Matrix: ...


@overload
def check(adapter: PathArgument, *, quick: Literal[True], **keywords: Unpack[CheckKeywords]) -> QuickLook: ...


@overload
def check(adapter: PathArgument, *, quick: bool, **keywords: Unpack[CheckKeywords]) -> Matrix | QuickLook: ...


def check(
    adapter: PathArgument,
    *,
    quick: bool = False,
    model: PathArgument | None = None,
    trained_on: str | None = None,
    serve: str | None = None,
    url: str | None = None,
    served_as: str | None = None,
    api_key_variable: str | None = None,
    template_options: Mapping[str, Any] | None = None,
    send_template_options: bool = False,
    swap: bool = False,
    engines: Sequence[str] = (),
    pythons: Sequence[PathArgument] = (),
    images: Sequence[str] = (),
    programs: Sequence[PathArgument] = (),
    export: PathArgument | None = None,
    quantizations: Sequence[str] = (),
    cases: PathArgument | None = None,
    columns: Sequence[str] = (),
    template: str | None = None,
    encoding: str | None = None,
    out: PathArgument | None = None,
    device: str | None = None,
    runtime: str | None = None,
    miniature: bool = False,
    listener: Listener | None = None,
) -> Matrix | QuickLook:
    """Judges whether a server answers as the adapter's trainer did, and returns the Matrix. Each keyword is a flag.

    The spec and the results are written into `out`, which is lora-parity-results/check by default.
    With `quick`, nothing is written or run, and it returns a dict of what is known without measuring.
    """
    if not cases:
        refuse_unused("there is no --cases", {"--column": columns, "--template": template, "--encoding": encoding})
    options = CheckOptions(
        adapter=os.fspath(adapter),
        quick=quick,
        model=os.fspath(model) if model else None,
        trained_on=None if trained_on is None else TrainedOn.parse(trained_on),
        server=ServerOptions(
            serve, url, api_key_variable, served_as, template_options or {}, send_template_options, swap
        ),
        engines=tuple(engines),
        pythons=tuple(os.fspath(path) for path in pythons),
        images=tuple(images),
        programs=tuple(os.fspath(path) for path in programs),
        export=user_path(export) if export else None,
        quantizations=tuple(name.strip().lower() for names in quantizations for name in names.split(",")),
        cases=CaseOptions(user_path(cases), tuple(columns), template, encoding) if cases else None,
        given_out=user_path(out) if out else None,
        device=device,
        runtime=runtime,
        subject=SubjectChoice(miniature),
    )
    listener = listener or LogListener()
    cache = Cache.default()
    sources = Sources(cache, listener)
    given = GivenAdapter.fetch(options.adapter, sources)
    known = quick_look(options, given, sources, cache, listener)
    if options.quick:
        return known
    # What the files tell is told at once, since measuring takes a while.
    for line in quick_text(known, last=False).splitlines():
        listener.note(line)
    return measure(options, given, sources, cache, listener)
