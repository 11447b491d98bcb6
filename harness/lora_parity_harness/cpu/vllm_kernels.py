"""Compiles vLLM's own AVX2 kernels from a release's sdist, against the torch installed here.

vLLM's wheels hold CUDA kernels only. This runs inside the environment, so the library suits its libc:

    python vllm_kernels.py SDIST OUTPUT [HEAD_SIZE...]

It imports nothing of its package, so that a copy works alone.
"""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

#: Starts the log line that gives the reason for failing.
FAILURE_MARK = "lora-parity: "
# oneDNN is a separate download, and vLLM falls back to F.linear without it. The others serve
# architectures beyond dense transformers, and would triple the compile time.
LEFT_OUT = ("dnnl", "fla", "moe", "mamba", "mla_", "spec_decode")
MISSING_KERNEL = "this model needs a kernel that the CPU build of vLLM leaves out"
FLAGS = ["-std=c++20", "-O1", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"]
DEFINES = ["-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DTORCH_EXTENSION_NAME=_C"]
MISSING_SOURCE = f"""#include <stdexcept>
extern "C" void lora_parity_missing_kernel() {{ throw std::runtime_error("{MISSING_KERNEL}"); }}
"""


class KernelError(Exception):
    """The kernels can't be built; the message says why in one line."""


def avx2_sources(cmake: str) -> list[str]:
    """The sources to compile, from the text of cmake/cpu_extension.cmake."""
    block = re.search(r"set\(VLLM_EXT_SRC_AVX2\b(.*?)\)", cmake, re.DOTALL)
    if block is None:
        raise KernelError("this vLLM release lists no AVX2 kernels, so it needs a GPU")
    listed = re.findall(r'"([^"]+)"', block[1])
    return [name for name in listed if not any(part in Path(name).name for part in LEFT_OUT)]


def plain_bindings(source: str) -> str:
    """torch_bindings.cpp without its oneDNN operators and its Python module.

    The library is loaded with torch.ops.load_library, so Python's headers need not be installed.
    """
    registration = re.search(r'ops\.def\(\s*"release_dnnl_matmul_handler', source)
    if registration:
        guard = list(re.finditer(r"^#if(?:.*\\\n)*.*", source[: registration.start()], re.MULTILINE))[-1]
        source = source[: guard.start()] + "#if 0" + source[guard.end() :]
    return re.sub(r"^REGISTER_EXTENSION\(.*", "", source, flags=re.MULTILINE)


def only_head_sizes(generator: str, sizes: list[int]) -> str:
    """The generator of the attention kernels, limited to the model's head sizes. Each size takes seconds."""

    def keep(match: re.Match[str]) -> str:
        return f"{match[1]}{[size for size in sizes if str(size) in re.split('[, ]+', match[2])]}"

    return re.sub(r"^(HEAD_DIMS_\d+ = )\[(.*)\]", keep, generator, flags=re.MULTILINE) if sizes else generator


def _unpack(sdist: Path, root: Path) -> None:
    with tarfile.open(sdist) as archive:
        for member in archive:
            parts = Path(member.name).parts[1:]
            if member.isfile() and parts[:1] in (("csrc",), ("cmake",)) and ".." not in parts:
                target = root.joinpath(*parts)
                target.parent.mkdir(parents=True, exist_ok=True)
                content = archive.extractfile(member)
                target.write_bytes(content.read() if content else b"")


def _call(command: list[str], cwd: Path, step: str) -> None:
    print(f"{step}\n", end="", flush=True)  # One write, so that threads don't share a line.
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode:
        print(done.stdout + done.stderr, flush=True)
        errors = [line for line in done.stderr.splitlines() if "error" in line.lower()]
        raise KernelError(f"{step} failed: {errors[0] if errors else f'exit code {done.returncode}'}")


def _compile(compiler: str, sources: list[str], torch: Path, root: Path) -> list[str]:
    includes = [root, root / "csrc", torch / "include", torch / "include/torch/csrc/api/include"]
    options = [*FLAGS, *DEFINES, *(f"-I{path}" for path in includes)]

    def unit(name: str, members: list[str], *flags: str) -> str:
        (root / f"{name}.cpp").write_text("".join(f'#include "{member}"\n' for member in members))
        _call([compiler, *flags, *options, "-c", f"{name}.cpp"], root, f"compiling {' '.join(members)}")
        return f"{name}.o"

    # Nearly all of a source's time goes into torch's headers. So all are compiled as one, and without the half of
    # those headers that is for building networks.
    (root / "lean/torch").mkdir(parents=True)
    (root / "lean/torch/all.h").write_text("#include <torch/types.h>\n")
    try:
        return [unit("all", sources, "-Ilean")]
    except KernelError:
        # Their private names may clash, or one may need more of torch.
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda at: unit(f"unit-{at}", [sources[at]]), range(len(sources))))


def _link(compiler: str, objects: list[str], torch: Path, root: Path) -> Path:
    """Links, giving each kernel that was left out a definition that raises when it is called."""
    command = [compiler, "-shared", "-fopenmp", *objects, "-o", "kernels.so", f"-L{torch / 'lib'}"]
    command += ["-ltorch", "-ltorch_cpu", "-lc10", "-Wl,--no-undefined", "-Wl,--no-demangle"]
    trial = subprocess.run(
        command, cwd=root, capture_output=True, text=True, check=False, env={**os.environ, "LC_ALL": "C"}
    )
    missing = sorted(set(re.findall(r"undefined (?:reference to [`']|symbol: )(\w+)", trial.stderr)))
    _call(command + [f"-Wl,--defsym={name}=lora_parity_missing_kernel" for name in missing], root, "linking")
    return root / "kernels.so"


def build(sdist: Path, output: Path, head_sizes: list[int]) -> None:
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    if compiler is None:
        raise KernelError("vLLM on the CPU needs a C++20 compiler, and none was found: install g++, or set CXX")
    found = importlib.util.find_spec("torch")
    if found is None or found.origin is None:
        raise KernelError("vLLM's kernels are compiled against torch, which this environment lacks")
    torch = Path(found.origin).parent
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        _unpack(sdist, root)
        cmake = root / "cmake/cpu_extension.cmake"
        sources = avx2_sources(cmake.read_text("utf-8") if cmake.exists() else "")
        bindings = root / "csrc/cpu/torch_bindings.cpp"
        bindings.write_text(plain_bindings(bindings.read_text("utf-8")), "utf-8")
        generator = root / "csrc/cpu/generate_cpu_attn_dispatch.py"
        if generator.exists():
            generator.write_text(only_head_sizes(generator.read_text("utf-8"), head_sizes), "utf-8")
            _call([sys.executable, generator.name], generator.parent, "generating attention code")
        (root / "Python.h").touch()
        (root / "missing.cpp").write_text(MISSING_SOURCE)
        objects = _compile(compiler, [*sources, "missing.cpp"], torch, root)
        shutil.copyfile(_link(compiler, objects, torch, root), output)


if __name__ == "__main__":
    try:
        build(Path(sys.argv[1]), Path(sys.argv[2]), [int(size) for size in sys.argv[3:]])
    except KernelError as error:
        sys.exit(f"{FAILURE_MARK}{error}")
