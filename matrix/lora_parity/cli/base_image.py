from __future__ import annotations

from typing import Annotated

import typer

from lora_parity.cli.options import AsJson, print_json
from lora_parity.cli.progress import Progress


def base_image(
    again: Annotated[bool, typer.Option("--again", help="Make it anew even if it exists.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make a Docker base image from Debian's packages, where no registry can be reached.

    Example: lora-parity base-image
    """
    from lora_parity.jobs import base_image as job

    name = job.base_image(again=again, listener=Progress())
    if as_json:
        print_json({"image": name})
    else:
        print(f"{name} is ready. Specs that name no `base_image` use it.")
