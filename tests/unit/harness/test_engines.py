"""The parts of the harness that need no engine."""

import math
import shutil

import pytest

from lora_parity.runner.crashes import why_ended
from lora_parity_harness.cpu.vllm_kernels import KernelError, _compile, avx2_sources, only_head_sizes, plain_bindings
from lora_parity_harness.engines.base import Refusal
from lora_parity_harness.engines.generation import translate
from lora_parity_harness.engines.recording import scored
from lora_parity_harness.engines.releases import at_least


def test_a_setting_that_an_engine_lacks_is_refused_and_not_dropped():
    assert translate({"a": 1, "idle": 2}, {"a": "b"}, ["idle"], "it") == {"b": 1}
    with pytest.raises(Refusal, match="it has no equivalent of c"):
        translate({"a": 1, "c": 2}, {"a": "b"}, [], "it")


def test_an_item_keeps_the_top_five_and_no_nan():
    item = scored([(math.nan, [(0, -math.inf), *((token, -1 / token) for token in range(1, 8))])])
    assert item["logprobs"] == [None]
    assert [token for token, _ in item["top"][0]] == [7, 6, 5, 4, 3]


def test_kernel_sources_come_from_the_releases_own_list():
    cmake = 'set(VLLM_EXT_SRC_AVX512 "x.cpp")\nset(VLLM_EXT_SRC_AVX2 "moe/a.cpp"\n # note\n "dnnl_b.cpp" "c_moe.cpp")'
    assert avx2_sources(cmake) == ["moe/a.cpp"]
    with pytest.raises(KernelError, match="lists no AVX2 kernels"):
        avx2_sources("")


def test_only_the_block_that_registers_onednn_is_disabled():
    kept, body = "#if A\n#endif\n", '\n  ops.def("release_dnnl_matmul_handler()");\n#endif\n'
    assert plain_bindings(f"{kept}#if B || \\\n  C{body}REGISTER_EXTENSION(N)") == f"{kept}#if 0{body}"


@pytest.mark.skipif(not shutil.which("g++"), reason="It needs g++.")
@pytest.mark.parametrize(
    ("second", "objects"),
    [("int b = small;", 1), ("static int own = 2;", 2), ("int b = whole;", 2)],
    ids=["together", "a name clashes", "it needs all of torch"],
)
def test_kernels_are_compiled_one_by_one_only_if_they_fail_together(tmp_path, second, objects):
    headers = tmp_path / "installed/include/torch"
    headers.mkdir(parents=True)
    (headers / "types.h").write_text("#pragma once\nconst int small = 1;")
    (headers / "all.h").write_text("#include <torch/types.h>\nconst int whole = 2;")
    for name, line in (("a.cpp", "static int own = 1;"), ("b.cpp", second)):
        (tmp_path / name).write_text(f"#include <torch/all.h>\n{line}")
    built = _compile("g++", ["a.cpp", "b.cpp"], tmp_path / "installed", tmp_path)
    assert [(tmp_path / name).exists() for name in built] == objects * [True]


def test_only_the_models_head_sizes_are_compiled():
    generator = "HEAD_DIMS_32 = [32, 64, 640]\nHEAD_DIMS_16 = [48]\n"
    assert only_head_sizes(generator, [64]) == "HEAD_DIMS_32 = [64]\nHEAD_DIMS_16 = []\n"
    assert only_head_sizes(generator, []) == generator


@pytest.mark.parametrize(
    ("code", "output", "reason"),
    [
        (137, "", "the process was killed by SIGKILL, as happens when memory runs out"),
        (-11, "", "the process was killed by SIGSEGV"),
        (1, "Traceback\nKeyError: 'x'\nbye", "the process ended with exit code 1 after KeyError: 'x'"),
        (
            1,
            "(worker) torch.OutOfMemoryError: 2 GiB\nKeyError: 'x'",
            "out of memory: (worker) torch.OutOfMemoryError: 2 GiB",
        ),
        (1, "lora-parity: no compiler", "no compiler"),
    ],
)
def test_why_a_program_ended(code, output, reason):
    assert why_ended(code, output).reason == reason


@pytest.mark.parametrize(
    ("installed", "release", "later"),
    [
        ("0.10.0", "0.9", True),
        ("0.4.9", "0.4.9.post3", False),
        ("0.5.0.dev3+git.1.gab", "0.5", True),
        ("0.4.9.post3", "0.5", False),
    ],
)
def test_releases_are_compared_as_versions(monkeypatch, installed, release, later):
    monkeypatch.setattr("importlib.metadata.version", lambda _: installed)
    assert at_least("engine", release) == later
