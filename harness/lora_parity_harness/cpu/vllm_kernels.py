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
#: A source with one of these in its name is not compiled. oneDNN is a separate download, and vLLM falls back to
#: F.linear without it. The others serve architectures beyond dense transformers, and would triple the compile time.
LEFT_OUT = ("dnnl", "fla", "moe", "mamba", "mla_", "spec_decode")
FLAGS = ["-std=c++20", "-O1", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"]
DEFINES = ["-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DTORCH_EXTENSION_NAME=_C"]
MISSING_KERNEL = "this model needs a kernel that the CPU build of vLLM leaves out"
#: The C++ function that is linked in the place of each kernel that was left out.
MISSING_SOURCE = f"""#include <stdexcept>
extern "C" void lora_parity_missing_kernel() {{ throw std::runtime_error("{MISSING_KERNEL}"); }}
"""


class KernelError(Exception):
    """The kernels can't be built; the message says why in one line."""


def avx2_sources(cmake: str) -> list[str]:
    """Returns the sources to compile, given the text of cmake/cpu_extension.cmake."""
    source_list = re.search(r"set\(VLLM_EXT_SRC_AVX2\b(.*?)\)", cmake, re.DOTALL)
    if source_list is None:
        raise KernelError("this vLLM release lists no AVX2 kernels, so it needs a GPU")
    sources = re.findall(r'"([^"]+)"', source_list[1])
    return [source for source in sources if not _is_left_out(source)]


def _is_left_out(source: str) -> bool:
    file_name = Path(source).name
    return any(word in file_name for word in LEFT_OUT)


def plain_bindings(source: str) -> str:
    """Returns the text of torch_bindings.cpp without its oneDNN operators and its Python module.

    The library is loaded with torch.ops.load_library, so Python's headers need not be installed.
    """
    onednn_operator = re.search(r'ops\.def\(\s*"release_dnnl_matmul_handler', source)
    if onednn_operator:
        # The last #if before this operator guards all of oneDNN's. Its condition may go on over several lines.
        text_before = source[: onednn_operator.start()]
        conditions = list(re.finditer(r"^#if(?:.*\\\n)*.*", text_before, re.MULTILINE))
        guard = conditions[-1]
        source = source[: guard.start()] + "#if 0" + source[guard.end() :]
    return re.sub(r"^REGISTER_EXTENSION\(.*", "", source, flags=re.MULTILINE)


def only_head_sizes(generator: str, sizes: list[int]) -> str:
    """Returns the text of the script that generates the attention kernels, limited to these head sizes.

    Each size takes seconds to compile. If no size is given, all are kept.
    """
    if not sizes:
        return generator

    def shortened(assignment: re.Match[str]) -> str:
        left_side, listed = assignment.groups()
        supported = re.split("[, ]+", listed)
        kept = [size for size in sizes if str(size) in supported]
        return f"{left_side}{kept}"

    return re.sub(r"^(HEAD_DIMS_\d+ = )\[(.*)\]", shortened, generator, flags=re.MULTILINE)


def _unpack(sdist: Path, root: Path) -> None:
    """Writes the sdist's folders csrc and cmake into `root`."""
    with tarfile.open(sdist) as archive:
        for member in archive:
            # The first part of each path is the release's name.
            parts = Path(member.name).parts[1:]
            if not member.isfile() or not parts or ".." in parts:
                continue
            if parts[0] not in ("csrc", "cmake"):
                continue
            target = root.joinpath(*parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            content = archive.extractfile(member)
            target.write_bytes(content.read() if content else b"")


def _run_step(command: list[str], folder: Path, step: str) -> None:
    """Prints the name of a step and runs its command. If that fails, prints its output and raises a KernelError."""
    print(f"{step}\n", end="", flush=True)  # It is one write, so that threads don't share a line.
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if process.returncode == 0:
        return
    print(process.stdout + process.stderr, flush=True)
    errors = [line for line in process.stderr.splitlines() if "error" in line.lower()]
    reason = errors[0] if errors else f"exit code {process.returncode}"
    raise KernelError(f"{step} failed: {reason}")


def _prepare_sources(root: Path, head_sizes: list[int]) -> list[str]:
    """Edits the unpacked sources so that they compile here, and returns those to compile."""
    cmake = root / "cmake/cpu_extension.cmake"
    cmake_text = cmake.read_text("utf-8") if cmake.exists() else ""
    sources = avx2_sources(cmake_text)

    bindings = root / "csrc/cpu/torch_bindings.cpp"
    bindings_text = plain_bindings(bindings.read_text("utf-8"))
    bindings.write_text(bindings_text, "utf-8")

    generator = root / "csrc/cpu/generate_cpu_attn_dispatch.py"
    if generator.exists():
        generator_text = only_head_sizes(generator.read_text("utf-8"), head_sizes)
        generator.write_text(generator_text, "utf-8")
        _run_step([sys.executable, generator.name], generator.parent, "generating attention code")

    # This header is still included, but nothing of it is used.
    (root / "Python.h").touch()
    (root / "missing.cpp").write_text(MISSING_SOURCE)
    return [*sources, "missing.cpp"]


def _compile(compiler: str, sources: list[str], torch_folder: Path, root: Path) -> list[str]:
    """Compiles the sources, and returns the names of the object files in `root`."""
    include_folders = [root, root / "csrc", torch_folder / "include", torch_folder / "include/torch/csrc/api/include"]
    include_options = [f"-I{folder}" for folder in include_folders]
    options = [*FLAGS, *DEFINES, *include_options]

    def compile_as_one(name: str, members: list[str], *first_options: str) -> str:
        includes = [f'#include "{member}"\n' for member in members]
        (root / f"{name}.cpp").write_text("".join(includes))
        command = [compiler, *first_options, *options, "-c", f"{name}.cpp"]
        _run_step(command, root, f"compiling {' '.join(members)}")
        return f"{name}.o"

    def compile_alone(number: int) -> str:
        return compile_as_one(f"unit-{number}", [sources[number]])

    # Nearly all of a source's time goes into torch's headers. So all are compiled as one, and without the half of
    # those headers that is for building networks.
    (root / "lean/torch").mkdir(parents=True)
    (root / "lean/torch/all.h").write_text("#include <torch/types.h>\n")
    try:
        return [compile_as_one("all", sources, "-Ilean")]
    except KernelError:
        # The sources' private names may clash, or one of them may need more of torch.
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(compile_alone, range(len(sources))))


def _link(compiler: str, objects: list[str], torch_folder: Path, root: Path) -> Path:
    """Links the library and returns its path. Each kernel that was left out raises an error when it is called."""
    command = [compiler, "-shared", "-fopenmp", *objects, "-o", "kernels.so", f"-L{torch_folder / 'lib'}"]
    command += ["-ltorch", "-ltorch_cpu", "-lc10", "-Wl,--no-undefined", "-Wl,--no-demangle"]
    missing = _undefined_symbols(command, root)
    definitions = [f"-Wl,--defsym={symbol}=lora_parity_missing_kernel" for symbol in missing]
    _run_step(command + definitions, root, "linking")
    return root / "kernels.so"


def _undefined_symbols(link_command: list[str], root: Path) -> list[str]:
    """Tries to link, and returns the symbols that the linker misses."""
    in_english = {**os.environ, "LC_ALL": "C"}
    trial = subprocess.run(link_command, cwd=root, capture_output=True, text=True, check=False, env=in_english)
    symbols = re.findall(r"undefined (?:reference to [`']|symbol: )(\w+)", trial.stderr)
    return sorted(set(symbols))


def _find_compiler() -> str:
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    if compiler is None:
        raise KernelError("vLLM on the CPU needs a C++20 compiler, and none was found: install g++, or set CXX")
    return compiler


def _find_torch() -> Path:
    """Returns the folder of the installed torch, without importing it."""
    module_spec = importlib.util.find_spec("torch")
    if module_spec is None or module_spec.origin is None:
        raise KernelError("vLLM's kernels are compiled against torch, which this environment lacks")
    return Path(module_spec.origin).parent


def build(sdist: Path, output: Path, head_sizes: list[int]) -> None:
    """Compiles the kernels of a vLLM sdist into the shared library `output`."""
    compiler = _find_compiler()
    torch_folder = _find_torch()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        _unpack(sdist, root)
        sources = _prepare_sources(root, head_sizes)
        objects = _compile(compiler, sources, torch_folder, root)
        library = _link(compiler, objects, torch_folder, root)
        shutil.copyfile(library, output)


def main() -> None:
    sdist = Path(sys.argv[1])
    output = Path(sys.argv[2])
    head_sizes = [int(size) for size in sys.argv[3:]]
    try:
        build(sdist, output, head_sizes)
    except KernelError as error:
        sys.exit(f"{FAILURE_MARK}{error}")


if __name__ == "__main__":
    main()
