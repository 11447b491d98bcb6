"""What each engine is installed as."""

from dataclasses import dataclass

from packaging.utils import canonicalize_name


@dataclass(frozen=True)
class Programs:
    """What an engine needs that is not a Python package to install: its server, and the converters for its files."""

    #: The programs that the harness finds on its PATH. The first is the server, without which the engine can't run.
    names: tuple[str, ...]
    #: The package on the Python index whose source archive has the converters. It is never installed.
    converter: str
    #: The Python package whose newest release the other Python packages go with, whatever the server's release is.
    dated_by: str
    #: The variable with the address of a running server that `--version` would ask, if it asks one.
    address_variable: str | None = None


@dataclass(frozen=True)
class Packages:
    """What an engine adds to an entry's own pins."""

    #: The package whose version names a cell.
    package: str
    #: The requirements of every environment of the engine.
    requires: tuple[str, ...]
    #: More requirements, which are left out where no check needs the model's weights.
    with_weights: tuple[str, ...] = ()
    #: The index's builds of these are for the same major release of CUDA as its torch.
    cuda_wheels: tuple[str, ...] = ()
    #: If this is set, `package` is on conda-forge and has these programs. Only `requires` comes from the Python index.
    programs: Programs | None = None

    @property
    def python_package(self) -> str:
        """The Python package that the engine's other Python packages go with."""
        return self.programs.dated_by if self.programs else self.package


#: Its source archive has a copy of llama.cpp's repository, with the converters that conda-forge leaves out.
GGUF_CONVERTER = "llama-cpp-python"
# Before 5.0, transformers can't read every tokenizer that later releases save.
_FOR_GGUF = (
    "torch",
    "transformers>=5",
    "numpy",
    "sentencepiece",
    "protobuf",
    "jinja2",
    "safetensors",
    "pyyaml",
    "requests",
    "tqdm",
)
LLAMA_CPP = Packages(
    "llama.cpp", _FOR_GGUF, programs=Programs(("llama-server", "llama-quantize"), GGUF_CONVERTER, "transformers")
)
OLLAMA = Packages("ollama", _FOR_GGUF, programs=Programs(("ollama",), GGUF_CONVERTER, "transformers", "OLLAMA_HOST"))

#: The packages that come from conda-forge, as it spells them.
CONDA_PACKAGES = (LLAMA_CPP.package, OLLAMA.package)


def package_name(spelling: str) -> str:
    """Returns a package's name as specs and locks spell it. That is the Python index's way, or else conda-forge's."""
    canonical = canonicalize_name(spelling)
    for name in CONDA_PACKAGES:
        if canonicalize_name(name) == canonical:
            return name
    return str(canonical)
