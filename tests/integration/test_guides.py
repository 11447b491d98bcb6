"""The tutorial and the guides work as they are written, from a wheel and in an empty home folder.

Each `sh` block is run. A block after a sentence with "Save ... as `NAME`:" is written to that file. A `text` block must
be part of what the block before it printed, but for numbers, white space and what "..." stands for.
"""

import re
import shlex
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from integration.tool import ROOT

PAGES = [ROOT / "docs/tutorial.md", *sorted(ROOT.glob("docs/guides/*.md"))]
#: nox and CI set these variables, and a user's shell doesn't have them. With nox's, uv would install into nox's venv.
NOT_A_USERS = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "PYTEST_ADDOPTS", "UV_PYTHON", "UV_PROJECT_ENVIRONMENT")
#: The script prints this after each block of commands.
SEPARATOR = "--- end of the block ---"


@pytest.fixture(scope="module")
def installed(tool, tmp_path_factory):
    """A venv that has the project's wheel, and nothing else of the checkout."""
    folder = tmp_path_factory.mktemp("installed")
    tool.uv("build", "--wheel", "--out-dir", folder, ROOT)
    tool.uv("venv", "--python", sys.executable, folder / "venv")
    tool.uv("pip", "install", "--compile-bytecode", "--python", folder / "venv", *folder.glob("*.whl"))
    return folder / "venv"


def script_of(page):
    """Returns the page as a shell script, and the output that it shows for each block of commands."""
    lines, shown = [], []
    paragraph = ""
    for token in MarkdownIt().parse(page.read_text("utf-8")):
        file = re.search(r"Save [^.`]* as `(\S+)`:$", paragraph)
        if token.type == "inline":
            paragraph = " ".join(token.content.split())
        elif token.type == "fence" and file:
            lines.append(f"printf %s {shlex.quote(token.content)} > {file[1]}")
            paragraph = ""
        elif token.type == "fence" and token.info == "sh":
            lines += [token.content, f"echo {SEPARATOR}"]
            shown.append("")
        elif token.type == "fence":
            assert token.info == "text", f"{page.name} has a block that is neither run, saved nor printed"
            shown[-1] = token.content
    return "\n".join(lines), shown


def loosely(text):
    without_numbers = re.sub(r"(?<![\w.=])\d[\d.]*(e-\d+)?|-[0-9a-f]{8}\b", "0", text)
    return " ".join(re.sub("-{3,}", "---", without_numbers).split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_works_as_it_is_written(tool, installed, tmp_path, page):
    env = {name: value for name, value in tool.env.items() if name not in NOT_A_USERS}
    env |= {"HOME": str(tmp_path), "VIRTUAL_ENV": str(installed), "PATH": f"{installed / 'bin'}:{env['PATH']}"}
    # Without Docker and a GPU, it takes the environments that the other tests have built.
    env |= {"DOCKER_HOST": f"unix://{tmp_path}/no-docker.sock", "CUDA_VISIBLE_DEVICES": ""}
    script, shown = script_of(page)
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True, check=False
    )
    print(done.stdout)
    assert done.returncode == 0

    for expected, printed in zip(shown, done.stdout.split(SEPARATOR), strict=False):
        for piece in expected.split("..."):
            assert loosely(piece) in loosely(printed)
