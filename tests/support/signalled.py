"""Runs a command that gets a signal at an exact point: signalled.py SIGNAL MODULE FUNCTION CALL ARGUMENT..."""

import functools
import importlib
import itertools
import os
import signal
import sys
import time

from lora_parity.cli import main

if __name__ == "__main__":
    name, module, path, call = sys.argv[1:5]
    del sys.argv[1:5]
    *owners, attribute = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(f"lora_parity.{module}"))
    function, calls = getattr(owner, attribute), itertools.count(1)

    def signalling(*arguments, **keywords):
        result = function(*arguments, **keywords)
        if next(calls) == int(call):
            os.kill(os.getpid(), getattr(signal, name))
            time.sleep(0.2)
        return result

    setattr(owner, attribute, signalling)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    main()
