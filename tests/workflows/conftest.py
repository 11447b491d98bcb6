from support.fixtures import cache, command, index_server, project, run_spec  # noqa: F401
