"""Says which of the environment variables that a command sets are the server's, and which of those a run may set."""

import re
from collections.abc import Mapping

#: This stands in the place of a key.
SECRET = "<secret>"

#: Only such variables can change what a server answers. A script exports many others.
_READ_BY_SERVERS = re.compile(r"(VLLM|SGLANG|SGL|FLASHINFER|TRITON|TORCH\w*|PYTORCH|NCCL|CUDA|CUBLAS|LD)_|PYTHONPATH$")
_ENGINES_OWN = re.compile(r"(VLLM|SGLANG|SGL)_")
_HOLDS_KEY = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?)(_ID)?$")
#: No answer depends on these.
_IDLE = re.compile(r"CUDA_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|\w+_(PORT|HOST_IP|USAGE_STATS|DO_NOT_TRACK|LOGGING_LEVEL)")
#: These name places, or further code, which a run must not reach.
_LEADS_ELSEWHERE = re.compile(
    r"(^|_)(HOST|IP|ADDR|URL|SERVER|ENDPOINT|DIR|PATH|ROOT|FILE|FOLDER|CACHE|PLUGINS?|MODELSCOPE|PACKAGE|RAY)(_|$)"
)
#: These only let the server do something, so they are the same without a GPU.
_PERMISSIONS = re.compile(r"\w+?_ALLOW_(RUNTIME_LORA|LONG_MAX|OVERWRITE_LONGER)\w+")


def without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns those of a command's variables that the server reads, with `<secret>` in the place of each key."""
    kept = {}
    for name, value in variables.items():
        if _READ_BY_SERVERS.match(name):
            is_key = _HOLDS_KEY.search(name) or re.search(r"://[^/]*@", value)
            kept[name] = SECRET if is_key else value
    return kept


def split_variables(variables: Mapping[str, str], device: str) -> tuple[dict[str, str], list[str]]:
    """Returns the variables that a run on this device sets, and as NAME=VALUE those that it is measured without."""
    to_set = {}
    left_out = []
    for name, value in variables.items():
        if _HOLDS_KEY.search(name) or _IDLE.fullmatch(name):
            continue
        is_usable = _ENGINES_OWN.match(name) and not _LEADS_ELSEWHERE.search(name) and "${" not in value
        if is_usable and value != SECRET and (device == "cuda" or _PERMISSIONS.fullmatch(name)):
            to_set[name] = value
        else:
            left_out.append(f"{name}={value}")
    return to_set, left_out
