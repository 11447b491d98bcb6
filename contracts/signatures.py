"""Reads a release's signatures, argument classes, flags and routes from its source, without running any of it."""

import ast
import re
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pypi_simple
from packaging.version import Version

from lora_parity.envs.index import patiently

#: For each name here, the classes that have stood for it.
CLASSES = {
    "vllm": {
        **{name: name for name in ("LLM", "LLMEngine", "EngineArgs", "SamplingParams", "BeamSearchParams")},
        **{name: name for name in ("LoRARequest", "RequestOutput", "CompletionOutput", "FrontendArgs")},
        "/v1/completions": "CompletionRequest",
        "/v1/chat/completions": "ChatCompletionRequest",
        "/tokenize": "Tokenize(Chat|Completion)?Request",
        "/v1/load_lora_adapter": "LoadLo[rR][aA]AdapterRequest",
        "/v1/unload_lora_adapter": "UnloadLo[rR][aA]AdapterRequest",
    },
    "sglang": {
        **{name: name for name in ("Engine", "ServerArgs", "SamplingParams")},
        "/v1/completions": "CompletionRequest",
        "/v1/chat/completions": "ChatCompletionRequest",
        "/tokenize": "TokenizeRequest",
        "/load_lora_adapter": "LoadLoRAAdapterReqInput",
        "/unload_lora_adapter": "UnloadLoRAAdapterReqInput",
    },
}
#: Arguments that may be passed by position.
POSITIONS = 4


def sources(index, package, version):
    """Each Python file of the package, from the release's smallest archive."""
    files = [file for file in index.files(package) if file.version == version]
    with tempfile.TemporaryDirectory() as folder, pypi_simple.PyPISimple() as client:
        smallest = min(files, key=lambda file: file.size or 0)
        archive = Path(folder, smallest.filename)
        patiently(lambda: client.download_package(smallest, archive, verify=bool(smallest.digests), timeout=300))
        if archive.suffix == ".whl":
            with zipfile.ZipFile(archive) as wheel:
                found = {name: wheel.read(name) for name in wheel.namelist() if name.endswith(".py")}
        else:
            with tarfile.open(archive) as sdist:
                members = (member for member in sdist if member.name.endswith(".py") and member.isfile())
                found = {member.name.partition("/")[2]: sdist.extractfile(member).read() for member in members}
    own = "vllm/" if package == "vllm" else ("sglang/srt/", "sglang/launch_server")
    return {name: text.decode("utf-8", "replace") for name, text in found.items() if name.startswith(own)}


def _signature(names, required, more=False):
    return {"first": names[:POSITIONS], "rest": sorted(set(names[POSITIONS:])), "required": required, "more": more}


def _of_function(function):
    arguments = function.args
    plain = [argument.arg for argument in [*arguments.posonlyargs, *arguments.args]][1:]
    required = plain[: len(plain) - len(arguments.defaults)]
    found = _signature(plain, required, more=arguments.kwarg is not None)
    return found | {"rest": sorted({*found["rest"], *(argument.arg for argument in arguments.kwonlyargs)})}


class Source:
    def __init__(self, files):
        self.files = files
        self.homes = {}
        for name in sorted(files, key=len):
            for found in re.findall(r"^class (\w+)", files[name], re.MULTILINE):
                self.homes.setdefault(found, []).append(name)

    def _nodes(self, file):
        return {node.name: node for node in ast.parse(self.files[file]).body if isinstance(node, ast.ClassDef)}

    def family(self, name, prefer=""):
        """The class after its bases."""
        homes = sorted(self.homes.get(name, ()), key=lambda file: prefer not in file)
        if not homes:
            return []
        node = self._nodes(homes[0])[name]
        bases = [base.id for base in node.bases if isinstance(base, ast.Name) and base.id != name]
        return [*(found for base in bases for found in self.family(base)), node]

    def classes_in(self, folder):
        return [node for file in self.files if folder in file for node in self._nodes(file).values()]


def _describe(nodes):
    members = [member for node in nodes for member in node.body]
    fields = [member.target.id for member in members if isinstance(member, ast.AnnAssign)]
    functions = [member for member in members if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef)]
    methods = {function.name: _of_function(function) for function in functions}
    assigned = re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", "\n".join(map(ast.unparse, nodes)))
    return {
        "init": methods.pop("__init__", None) or _signature(list(dict.fromkeys(fields)), []),
        "methods": methods,
        "attributes": sorted({*fields, *assigned}),
    }


def read(package, version, files):
    source, classes = Source(files), {}
    # The second engine is the default from 0.8.0.
    prefer = {"LLMEngine": "vllm/v1/" if Version(version) >= Version("0.8") else "vllm/engine/"}
    for name, pattern in CLASSES[package].items():
        names = [found for found in source.homes if re.fullmatch(pattern, found)]
        where = prefer.get(name, "openai" if name.startswith("/") else "sampling_params")
        nodes = [node for found in names for node in source.family(found, where)]
        nodes += source.classes_in("arg_groups/fields/") if name == "ServerArgs" else []
        if nodes:
            classes[name] = _describe(nodes)
    text = "\n".join(files.values())
    serving = "\n".join(files[name] for name in files if re.search(r"arg_utils|cli_args|api_server|server_args", name))
    # Newer releases make a flag of each field.
    fields = [classes[name]["attributes"] for name in ("EngineArgs", "FrontendArgs", "ServerArgs") if name in classes]
    only_keywords = set(re.findall(r"^ +(\w+): A\[[^\n]*no_cli=True", text, re.MULTILINE))
    flags = {field for group in fields for field in group} - only_keywords
    flags |= set(re.findall(r"""["']--([\w-]+)["']""", serving))
    flags |= {"no_enable_prefix_caching"} if "BooleanOptionalAction" in serving else set()
    return {
        "classes": classes,
        "flags": sorted({flag.replace("-", "_") for flag in flags}),
        "routes": sorted(set(re.findall(r"""\.(?:get|post|api_route)\(\s*["'](/[\w/]+)["']""", text))),
        "variables": sorted(set(re.findall(r"\bVLLM_[A-Z_]+", text))) if package == "vllm" else [],
        "programs": sorted(
            name[:-3].replace("/", ".") for name, text in files.items() if re.search(r"__name__ == .__main__", text)
        ),
    }


def shortened(found, words):
    """Without the names that the harness doesn't have, which no call of its can depend on."""

    def kept(names):
        return [name for name in names if name.removeprefix("no_") in words]

    def signature(given):
        return given | {"rest": kept(given["rest"])}

    classes = {
        name: {
            "init": signature(given["init"]),
            "methods": {method: signature(given["methods"][method]) for method in kept(given["methods"])},
            # Only these have their attributes read.
            "attributes": kept(given["attributes"]) if re.search("LLM|Output|^Engine$", name) else [],
        }
        for name, given in found["classes"].items()
        if name != "FrontendArgs"
    }
    routes = [route for route in found["routes"] if route in classes or route == "/health"]
    return {key: kept(found[key]) for key in ("flags", "variables", "programs")} | {
        "classes": classes,
        "routes": routes,
    }
