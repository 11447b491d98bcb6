"""Every error that ends a command, with its exit code; and the failure that ends only a cell."""

import difflib
from collections.abc import Iterable
from typing import Literal

FailureStatus = Literal["unresolvable", "skipped", "build_failed", "not_run"]


class ParityError(Exception):
    """An error that ends a command. Its message names the place, the cause and the next step."""

    exit_code = 3


class InputError(ParityError):
    """A spec, a file that it names, or an argument is wrong."""

    exit_code = 2


class JobError(ParityError):
    """The input is fine, but the job could not be done."""


class HubError(ParityError):
    """A model, tokenizer or adapter could not be had from the hub. It is always an InputError or a JobError."""

    def __init__(self, message: str, repository: str = "") -> None:
        super().__init__(message)
        self.repository = repository


class HubRefused(InputError, HubError):
    """The hub doesn't serve the repository."""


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
    """Returns the message for something that --offline keeps from being fetched."""
    return (
        f"{what} is not in the cache, and --offline forbids fetching it. Run `lora-parity build` with a network first"
    )


def nearest(name: str, valid: Iterable[str]) -> str | None:
    """Returns the valid name that a wrong one is most like, whatever their case, or None if none is close."""
    by_lower_case = {choice.lower(): choice for choice in valid}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    return by_lower_case[matches[0]] if matches else None


def unknown(kind: str, name: str, valid: Iterable[str]) -> str:
    """Returns the message for a name that is not among the valid ones."""
    choices = list(valid)
    opening = f"unknown {kind} `{name}`."
    if match := nearest(name, choices):
        return f"{opening} Did you mean `{match}`?"
    choices_text = ", ".join(choices) or "none"
    return f"{opening} Choose from: {choices_text}."


def http_status(error: BaseException) -> int | None:
    """Returns the status of the response that an HTTP library's error is about, if it has one."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None)
