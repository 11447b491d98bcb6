"""nox -s cell -- REQUIREMENTS ARGUMENT..., with an --envdir for each cell."""

import nox


@nox.session(venv_backend="uv")
def cell(session):
    session.install(*session.posargs[0].split())
    session.run("python", *session.posargs[1:])
