"""Every error that ends a command, with its exit code; and the failure that ends only a cell."""

import difflib
from collections.abc import Iterable
from typing import Literal

FailureStatus = Literal["unresolvable", "skipped", "build_failed", "not_run"]


class ParityError(Exception):
    """Its message names the place, the cause and the next step."""

    exit_code = 3


class InputError(ParityError):
    """A spec, a file that it names, or an argument is wrong."""

    exit_code = 2


class JobError(ParityError):
    """The input is fine, but the job could not be done."""


class HubError(ParityError):
    """A model, tokenizer or adapter could not be had from the hub. It is always one of the two above as well."""

    def __init__(self, message: str, repository: str = "") -> None:
        super().__init__(message)
        self.repository = repository


class HubRefused(InputError, HubError):
    """The hub doesn't serve it."""


class HubUnreachable(JobError, HubError):
    """The hub doesn't answer, or may not be asked."""


class RunFailure(Exception):
    """Why a run never got to start its engine. It is caught for each run and kept as a value."""

    def __init__(self, status: FailureStatus, reason: str, *, elsewhere: bool = False) -> None:
        """With `elsewhere`, only this machine's hardware is in the way, so the environment is worth building."""
        super().__init__(status, reason)
        self.elsewhere = elsewhere
        self.status = status
        self.reason = " ".join(reason.split())

    def __str__(self) -> str:
        return self.reason


def not_fetched(what: str) -> str:
    return (
        f"{what} is not in the cache, and --offline forbids fetching it. Run `lora-parity build` with a network first"
    )


def nearest(name: str, valid: Iterable[str]) -> str | None:
    spelled = {choice.lower(): choice for choice in valid}
    return next((spelled[match] for match in difflib.get_close_matches(name.lower(), spelled, n=1, cutoff=0.5)), None)


def unknown(kind: str, name: str, valid: Iterable[str]) -> str:
    """The message for a name that is not among the valid ones."""
    choices = list(valid)
    match = nearest(name, choices)
    advice = f"Did you mean `{match}`?" if match else f"Choose from: {', '.join(choices) or 'none'}."
    return f"unknown {kind} `{name}`. {advice}"


def http_status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
