from support.fixtures import cache, command, index_server, project  # noqa: F401
