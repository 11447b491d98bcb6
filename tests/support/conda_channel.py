"""A small conda-forge and the converters' source archives on the test index, for the real rattler to work on.

Its servers are shell scripts that print their version. They say nothing about the real ones.
"""

import hashlib
import io
import json
import tarfile

from rattler import Subdir

from support.index import publish

#: name, version, build, requirements
BUILDS = [
    *(("llama.cpp", number, "cpu_mkl_0", ["mkl"]) for number in ("8100", "8200", "8300", "8400", "8500")),
    ("llama.cpp", "8400", "cuda121_0", ["__cuda >=12"]),
    ("llama.cpp", "8600", "cuda121_0", ["__cuda >=12"]),
    ("llama.cpp", "8000", "cpu_mkl_0", ["__glibc >=9"]),
    ("ollama", "0.9.0", "cpu_0", []),
    ("ollama", "0.24.0", "cpu_0", []),
    ("mkl", "2026.0", "0", []),
]
MKL_BYTES = 100_000
CONVERTERS = ("0.2.0", "0.3.1", "0.3.2", "0.3.3")
#: The requirements of the engines that the test index lacks.
PYTHON_PACKAGES = [(name, "1.0", "2020-01-01", []) for name in ("safetensors", "pyyaml", "requests", "tqdm")]


def server_script(version):
    return f'#!/bin/sh\necho "version: {version} (abc1234)"\n'


def archive(files, compression):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=f"w:{compression}") as tar:
        for path, text in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(text.encode())
            member.mode = 0o755
            tar.addfile(member, io.BytesIO(text.encode()))
    return content.getvalue()


def conda_package(record):
    script = server_script(record["version"])
    files = {
        "llama.cpp": {"bin/llama-server": script, "bin/llama-quantize": script},
        "ollama": {"bin/ollama": script},
        "mkl": {"lib/libmkl.so": "x" * MKL_BYTES, "bin/python": "#!/bin/sh\nexit 1\n"},
    }[record["name"]]
    paths = [{"_path": path, "path_type": "hardlink", "size_in_bytes": len(text)} for path, text in files.items()]
    info = {"info/index.json": json.dumps(record), "info/paths.json": json.dumps({"paths_version": 1, "paths": paths})}
    return archive(info | files, "bz2")


def channel_pages():
    subdir = str(Subdir.current())
    pages = {}
    records = {}
    for name, version, build, depends in BUILDS:
        record = {"name": name, "version": version, "build": build, "build_number": 0, "depends": depends}
        record["subdir"] = subdir
        content = conda_package(record)
        file_name = f"{name}-{version}-{build}.tar.bz2"
        pages[f"/conda/conda-forge/{subdir}/{file_name}"] = content
        records[file_name] = record | {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content)}
    for folder, packages in ((subdir, records), ("noarch", {})):
        repodata = {"info": {"subdir": folder}, "packages": packages, "packages.conda": {}}
        pages[f"/conda/conda-forge/{folder}/repodata.json"] = json.dumps(repodata).encode()
    return pages


def converter_pages():
    pages = {}
    files = []
    for version in CONVERTERS:
        top = f"llama_cpp_python-{version}"
        sources = {"convert_hf_to_gguf.py": f"# {version}", "gguf-py/gguf/__init__.py": "", "src/llama.cpp": ""}
        if version != "0.2.0":
            sources["convert_lora_to_gguf.py"] = ""
        content = archive({f"{top}/vendor/llama.cpp/{path}": text for path, text in sources.items()}, "gz")
        url = f"/files/{top}.tar.gz"
        pages[url] = content
        files.append(
            {"filename": f"{top}.tar.gz", "url": url, "hashes": {"sha256": hashlib.sha256(content).hexdigest()}}
        )
    listing = {"meta": {"api-version": "1.0"}, "name": "llama-cpp-python", "files": files}
    pages["/simple/llama-cpp-python/"] = json.dumps(listing).encode()
    return pages


def publish_programs(server, monkeypatch):
    """Serves all that llama.cpp and Ollama are installed from, until the test ends."""
    publish(server, monkeypatch, *PYTHON_PACKAGES)
    for path, content in (channel_pages() | converter_pages()).items():
        monkeypatch.setitem(server.pages, path, content)
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", server.url.replace("/simple", "/conda"))
