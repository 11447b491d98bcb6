from support.fixtures import cache, command, index_server, project  # noqa: F401
from support.hub import hub  # noqa: F401
