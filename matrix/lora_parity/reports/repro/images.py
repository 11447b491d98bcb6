"""Gives a repro folder the images of its cases, as files."""

import base64
import dataclasses
import re

from lora_parity.reports.repro.fault import CaseJson, Fault
from lora_parity.results.folder import EVIDENCE, IMAGES_FILE, Results

#: Results may be a stranger's, so a file is named only after what these match.
_ADDRESS = re.compile(r"data:image/(?P<kind>[a-z]+);base64,(?P<content>.*)")
_DIGEST = re.compile(r"[0-9a-f]+")


def with_image_files(fault: Fault, results: Results) -> tuple[Fault, dict[str, bytes]]:
    """Returns the fault with a path in the place of each image's digest, and the content of each of those files."""
    if not fault.with_images:
        return fault, {}
    addresses = results.json(f"{EVIDENCE}/{IMAGES_FILE}")
    files = {}

    def path_of(digest: str) -> str:
        address = _ADDRESS.fullmatch(addresses[digest])
        if address is None or not _DIGEST.fullmatch(digest):
            raise ValueError(f"{IMAGES_FILE} holds something that is no image")
        path = f"images/{digest}.{address['kind']}"
        files[path] = base64.b64decode(address["content"])
        return path

    def with_paths(case: CaseJson) -> CaseJson:
        changed = dict(case)
        if "images" in case:
            changed["images"] = [path_of(digest) for digest in case["images"]]
        if "chats" in case:
            changed["chats"] = [with_paths(chat) for chat in case["chats"]]
        return changed

    return dataclasses.replace(fault, cases=[with_paths(case) for case in fault.cases]), files
