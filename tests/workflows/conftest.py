from support.fixtures import cache, command, index_server, project, run_spec  # noqa: F401
from support.hub import hub  # noqa: F401
