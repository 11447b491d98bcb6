"""llama.cpp and Ollama are installed from the real conda-forge, and their servers and converters start."""

import pytest

#: The other tests in Docker have this torch, so its layer is there already.
PYTHON_PINS = "torch: 2.13.0, transformers: 5.19.0, llama-cpp-python: 0.3.38"


def write_spec(specs, name, *entries):
    (specs / name).write_text(f"""
model: ./embedded/model
cases: ticket-router/cases.jsonl
checks: [tokens]
reference: {{engine: hf, packages: {{transformers: 5.19.0}}}}
matrix: [{", ".join(entries)}]
""")
    return specs / name


@pytest.fixture(scope="module")
def both(specs):
    llama_cpp = f"{{engine: llama.cpp, packages: {{llama.cpp: 9222, {PYTHON_PINS}}}}}"
    ollama = f"{{engine: ollama, packages: {{ollama: 0.24.0, {PYTHON_PINS}}}}}"
    return write_spec(specs, "programs.yaml", llama_cpp, ollama)


@pytest.mark.parametrize("runtime", ["venv", pytest.param("docker", marks=pytest.mark.extra)])
def test_both_servers_and_the_converters_start(request, runtime, tool, both):
    if runtime == "docker":
        request.getfixturevalue("tidy_docker")
    _, *runs = tool.json("build", both, "--device=cpu", f"--runtime={runtime}")["runs"]
    assert [(run["status"], run["reason"]) for run in runs] == [("built", "")] * 2
    assert [run["imported"]["transformers"] for run in runs] == ["5.19.0"] * 2


def test_the_version_of_a_users_own_server_is_read(tool, both, specs):
    tool.call("build", both, "--device=cpu", "--runtime=venv")
    entries = []
    for engine, release in (("llama.cpp", "9222"), ("ollama", "0.24.0")):
        record = next(tool.cache.glob(f"programs/*/conda-meta/{engine}-{release}-*.json"))
        programs = record.parents[1] / "bin"
        entries.append(f"{{engine: {engine}, environment: {{programs: '{programs}'}}, packages: {{{PYTHON_PINS}}}}}")
    _, *cells = tool.json("plan", write_spec(specs, "own-programs.yaml", *entries), "--device=cpu")["cells"]
    assert [cell["label"] for cell in cells] == ["llama.cpp 9222", "ollama 0.24.0"]
