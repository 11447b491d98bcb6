"""Checks every call that the harness makes to vLLM and SGLang against the source of real releases."""

import argparse
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tabulate import tabulate

from calls import check_all
from lora_parity.core.cache import Cache
from lora_parity.core.resources import HARNESS
from lora_parity.envs.index import Index
from signatures import read, shortened, sources

EXTRACT = Path(__file__).with_name("extract.json")
#: The releases on both sides of each change that the harness follows, where both have a small archive.
RELEASES = {
    "vllm": "0.3.2 0.3.3 0.4.1 0.4.2 0.4.3 0.5.0 0.5.3 0.5.4 0.5.5 0.6.1 0.6.2 0.6.3 0.6.4 0.6.5 0.7.0 0.7.2 0.7.3 "
    "0.8.0 0.9.0 0.9.1 0.10.1 0.10.2 0.11.0 0.11.1 0.12.0 0.13.0 0.31.0 0.34.0 0.35.0",
    "sglang": "0.4.0 0.4.2.post1 0.4.2.post2 0.4.2.post4 0.4.5.post2 0.4.5.post3 0.4.6.post1 0.4.6.post2 0.4.9.post2 "
    "0.4.9.post3 0.4.10.post2 0.5.2 0.5.5 0.5.15 0.5.20 0.5.23 1.0.1",
}
#: The extract has these.
IN_EXTRACT = {"vllm": "0.3.2 0.4.3 0.6.2 0.6.3 0.9.1 0.13.0 0.35.0", "sglang": "0.4.0 0.4.9.post2 0.4.9.post3 1.0.1"}


def fetch():
    """With each package's newest release too."""
    index = Index(Cache.default(), refresh=True)
    wanted = [
        (package, version)
        for package, versions in RELEASES.items()
        for version in dict.fromkeys([*versions.split(), str(index.stable(package)[-1])])
    ]
    print(f"Fetching the source of {len(wanted)} releases.", file=sys.stderr)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda release: read(*release, sources(index, *release)), wanted)
        return dict(zip(map(" ".join, wanted), found, strict=True))


def write_extract(signatures):
    text = "\n".join(file.read_text() for file in HARNESS.rglob("engines/*.py"))
    words = {*re.findall(r"\w+", text), *re.findall(r"[\w.]+", text)}
    names = [f"{package} {version}" for package, versions in IN_EXTRACT.items() for version in versions.split()]
    lines = (f'"{name}": {json.dumps(shortened(signatures[name], words), separators=(",", ":"))}' for name in names)
    EXTRACT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write-extract", action="store_true", help="renew the signatures that the unit tests check")
    parser.add_argument("--verbose", action="store_true", help="list what each release lacks")
    given = parser.parse_args()
    signatures = fetch()
    if given.write_extract:
        write_extract(signatures)
    reports = {f"{release.package} {release.version}": (release, report) for release, report in check_all(signatures)}
    rows = [[name, len(r.checked), len(report.refused), len(report.breaches)] for name, (r, report) in reports.items()]
    print(tabulate(rows, ["release", "calls and keywords that fit", "unsupported", "breaches"]))
    for name, (_, report) in reports.items():
        lacking = [f"{what}: {why}" for what, why in report.refused.items() if given.verbose]
        print(*(f"{name}: {line}\n" for line in [*lacking, *(f"BREACH {b}" for b in report.breaches)]), sep="", end="")
    sys.exit(any(report.breaches for _, report in reports.values()))


if __name__ == "__main__":
    main()
