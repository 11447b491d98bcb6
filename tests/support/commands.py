"""Reads server commands, and checks for each what must hold for all."""

import os
from pathlib import Path

import pytest

from lora_parity.core.errors import InputError
from lora_parity.spec.commands.reading import command_text, read_command

KEY = "sk-0123secret"
SAVED_AS = [
    pytest.param(str.encode, id="plain"),
    pytest.param(lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), id="bom-crlf"),
    pytest.param(lambda text: text.replace("\n", "\r\n").encode("utf-16"), id="utf-16"),
]


@pytest.fixture(autouse=True, scope="module")
def bare_environment():
    """Takes away the variables that could fill in a command."""
    with pytest.MonkeyPatch.context() as patch:
        for name in set(os.environ) - {"PATH", "PYTEST_CURRENT_TEST"}:
            patch.delenv(name)
        patch.setenv("HOME", "/home/user")
        yield


def read(text, folder):
    """Returns the command, whose text must be read back as the same from another folder."""
    command = read_command(text, folder, "--serve")
    assert read_command(command_text(command), Path("/elsewhere"), "--serve") == command
    return command


def refusal(text, folder):
    """Returns the error message, which must not hold the key."""
    with pytest.raises(InputError) as raised:
        read_command(text, folder, "--serve")
    assert KEY not in str(raised.value)
    return str(raised.value)
