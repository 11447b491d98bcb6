import contextlib

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lora_parity.core.errors import InputError
from lora_parity.core.resources import SPECS
from lora_parity.envs.index import Index
from lora_parity.spec.load import load_spec
from lora_parity.spec.schema import Entry, SpecFile
from lora_parity.spec.variants import expand


@pytest.fixture
def variants(project, cache):
    def matrix(text):
        spec = load_spec(project.spec(f"reference: {{engine: hf}}\n{text}"))
        return [(variant.engine, variant.axes) for variant in expand(spec, spec.reference, Index(cache).meant_by)[1:]]

    return matrix


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("adaptors: {}", 3, "unknown key `adaptors`. Did you mean `adapters`?"),
        ("matrix:\n  - engine: hf\n  - engine: vlm", 5, "unknown engine `vlm`. Did you mean `vllm`?"),
        ("matrix:\n  - engine: hf\n    package: {}", 5, "Did you mean `packages`?"),
        ("matrix:\n  - dtype: float16", 4, "`engine` is missing"),
        ("matrix:\n  - engine: hf\n    dtype:\n      - float16\n      - flaot32", 7, "Did you mean `float32`?"),
        ("matrix:\n  - engine: hf\n    packages: {peft: newest}", 5, "`newest` is neither a release"),
        ("matrix:\n  - engine: hf\n    packages: {peft: []}", 5, "this list is empty"),
        ("matrix:\n  - engine: hf\n    packages: {'--index=x': 1.0}", 5, "is not a package's name"),
        ("matrix:\n  - engine: hf\n    packages: {a_b: 1, A-B: 2}", 5, "a-b is given twice"),
        ("matrix:\n  - engine: hf\n    options: {vllm: {a: 1}}", 5, "these options are for vllm"),
        ("matrix:\n  - engine: hf\n    options: {hf: {call: confg}}", 5, "Did you mean `config`?"),
        ("matrix:\n  - engine: hf\n    force: [torch]", 5, "`force` takes packages that this entry pins"),
        ("matrix:\n  - engine: hf\n    python: 3.8", 5, "not a Python from 3.9 on"),
        ("matrix: {engine: hf}", 3, "`matrix` must be a list, but is a mapping"),
        ("checks: [tokens, gready]", 3, "Did you mean `greedy`?"),
        ("checks: [adapter]", 3, "needs at least one adapter"),
        ("device: gpu0", 3, "unknown device `gpu0`"),
        ("generation:\n  num_beam: 4", 4, "Did you mean `num_beams`?"),
        ("generation:\n  num_beams: four", 4, "`num_beams` must be a whole number, but is 'four'"),
        ("generation: {max_new_tokens: 0}", 3, "greater than or equal to 1"),
        ("adapters:\n  a: {synthetic: rs_lora}", 4, "Did you mean `rslora`?"),
        ("adapters:\n  a: ./god", 4, "no folder `./god`; paths are relative to the spec. Did you mean `good`?"),
        ("adapters:\n  a: ./model", 4, "has no adapter_config.json"),
        ("adapters: {aa: good}\nmatrix:\n  - {engine: hf, adapters: {ab: good}}", 5, "Did you mean `aa`?"),
        ("reference:\n  engine: hf\n  packages: {peft: [0.4.0, 0.5.0]}", 5, "the reference is one run"),
        ("device: cpu\ndevice: cuda", 4, "`device` is given twice; the first is on line 3"),
        ("matrix:\n\t- engine: hf", 4, "not valid YAML"),
        ("matrix: &a [*a]", 3, "nested 30 deep"),
    ],
)
def test_a_wrong_spec_gets_file_line_and_cause(project, text, line, cause):
    path = project.spec(text)
    with pytest.raises(InputError) as raised:
        load_spec(path)
    assert str(raised.value).startswith(f"{path}:{line}: ")
    assert cause in str(raised.value)


def test_values_mean_what_was_typed(variants):
    entry = """
    - engine: vllm
      python: 3.10
      cuda: cu121
      dtype: bf16
      packages: {Transformers: 4.40, vllm: v1.0.0}
      env: {SWITCH: on, COUNT: 010}
      options: {vllm: {eager: true, size: 2, sizes: [[1, 2]]}}
    """
    assert variants(f"matrix:{entry}")[0][1] == {
        "python": "3.10",
        "cuda": "12.1",
        "dtype": "bfloat16",
        "packages.transformers": "4.40.0",
        "packages.vllm": "1.0.0",
        "env.SWITCH": "on",
        "env.COUNT": "010",
        "options.vllm.eager": True,
        "options.vllm.size": 2,
        "options.vllm.sizes": [1, 2],
    }


def test_a_range_is_the_last_patch_of_each_minor_without_yanked_or_pre_releases(variants):
    matrix = variants("matrix: [{engine: hf, packages: {transformers: '>=5'}}]")
    assert [axes["packages.transformers"] for _, axes in matrix] == ["5.0.1", "5.1.0"]


def test_options_multiply_only_their_own_engine(variants):
    matrix = variants("matrix: [{engine: [hf, vllm], dtype: [float16, bfloat16], options: {vllm: {size: [1, 2]}}}]")
    assert [engine for engine, _ in matrix] == ["hf"] * 2 + ["vllm"] * 4


def test_exclude_removes_the_runs_that_match_all_of_a_rule(variants):
    matrix = variants(
        "matrix: [{engine: hf, dtype: [float16, bfloat16], packages: {peft: [0.4.0, 0.5.0]}}]\n"
        "exclude: [{dtype: bfloat16, packages: {peft: '<0.5'}}]"
    )
    assert [tuple(axes.values()) for _, axes in matrix] == [
        ("float16", "0.4.0"),
        ("float16", "0.5.0"),
        ("bfloat16", "0.5.0"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("matrix: [{engine: hf}]\nexclude: [{dtype: float16}]", ":5: this rule matches no run"),
        ("matrix: [{engine: hf, packages: {tranformers: 5.0.0}}]", ":4: .* Did you mean `transformers`?"),
        ("matrix: [{engine: hf, packages: {peft: '>9'}}]", ":4: no release of peft .* from 0.4.0 to 0.7.0"),
    ],
)
def test_axes_that_come_to_nothing_are_errors(variants, text, cause):
    with pytest.raises(InputError, match=cause):
        variants(text)


def test_anchors_merge_and_a_repeated_run_is_kept_once(variants):
    matrix = variants("matrix: [&a {engine: vllm, dtype: float16}, {<<: *a, dtype: bfloat16}, *a, {engine: hf}]")
    assert matrix == [("vllm", {"dtype": "float16"}), ("vllm", {"dtype": "bfloat16"})]


@pytest.mark.parametrize(
    ("text", "checks", "left_out"),
    [
        ("", "tokens base greedy text batch", []),
        ("adapters: {a: good}\ngeneration: {max_new_tokens: 4}", "tokens base adapter greedy text batch", []),
        ("generation: {num_beams: 2}", "tokens base greedy generation text batch", []),
        ("matrix: [{engine: hf, generation: {num_beams: 2}}]", "tokens base greedy generation text batch", []),
        ("generation: {do_sample: true}", "tokens base greedy text batch", ["sampling"]),
        ("samples: 300", "tokens base greedy text batch sampling", []),
        ("task: {match: exact}", "tokens base greedy text batch task", []),
        ("checks: [text, tokens, sampling]", "tokens text sampling", []),
    ],
)
def test_the_checks_that_apply_on_the_cpu(project, text, checks, left_out):
    spec = load_spec(project.spec(text))
    assert (spec.on_device("cpu").checks, spec.on_device("cpu").left_out) == (checks.split(), left_out)
    assert sorted(spec.on_device("cuda").checks) == sorted(checks.split() + left_out)


@pytest.mark.parametrize(
    ("text", "cpu", "cuda"),
    [("", 5, 7), ("stress: all", 7, 7), ("stress: {cases: short}", 5, 5), ("stress: off", 0, 0)],
)
def test_long_stress_cases_are_opt_in_on_the_cpu(project, text, cpu, cuda):
    stresses = [load_spec(project.spec(text)).on_device(device).stress for device in ("cpu", "cuda")]
    assert [len(stress.cases) + len(stress.long) for stress in stresses] == [cpu, cuda]


@pytest.mark.parametrize(
    ("case", "text", "match", "expected"),
    [
        ('{"question": "2 + 2?", "answer": "Add them.\\n#### 4"}', "", "last_number", ["Add them.\n#### 4"]),
        ('{"question": "Which?", "choices": ["1", "0"], "answer": 0}', "", "choice", ["1"]),
        ('{"prompt": "Which?", "choices": ["x", "y"], "expected": "B"}', "", "choice", ["y"]),
        ('{"prompt": "Which?", "expected": "B"}', "task: {choices: [B, A]}", "choice", ["B"]),
        ('{"prompt": "Who?", "expected": ["Ann", 7]}', "", "normalised", ["Ann", "7"]),
        ('{"prompt": "Who?", "expected": 0}', "task: {pattern: 'is (.)'}", "regex", ["0"]),
    ],
)
def test_a_task_takes_all_cases_and_its_match_follows_from_them(project, case, text, match, expected):
    (project.folder / "cases.jsonl").write_text(f"{case}\n" * 3)
    spec = load_spec(project.spec(f"max_cases: 2\n{text}"))
    assert (spec.task.match, len(spec.cases), [c.expected for c in spec.task.cases]) == (match, 2, [expected] * 3)


@pytest.mark.parametrize(
    ("case", "text", "cause"),
    [
        ('"choices": ["x", "y"], "expected": 2', "", "is none of its choices"),
        ('"choices": "xy"', "", ":1: `choices` must be a list"),
        ('"expected": "x"', "task: {match: choice}", "case-1 has no `choices`"),
        ('"expected": "x"', "task: {match: last_number}", "holds no number"),
        ('"expected": {"a": 1}', "", "must be text, a number or a list"),
        ('"expected": "x"', "task: {match: regex}", ":3: `match: regex` needs a `pattern`"),
        ('"expected": "x"', "task: {pattern: '('}", ":3: `.` is not a regular expression"),
        ('"expected": "x"', "tolerances: {bf61: {}}", ":3: unknown dtype `bf61`"),
        ('"expected": "x"', "tolerances: {bf16: {slope: -1}}", ":3: `slope`: input should be greater than 0"),
    ],
)
def test_a_task_or_tolerance_that_cannot_work_is_an_error(project, case, text, cause):
    (project.folder / "cases.jsonl").write_text(f'{{"prompt": "p", {case}}}')
    with pytest.raises(InputError, match=cause):
        load_spec(project.spec(text))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("engine: openai", "needs the `url`"),
        ("engine: vllm, url: 'http://127.0.0.1/v1'", "only engine is `openai`"),
        ("engine: openai, url: 'http://me:secret@127.0.0.1'", "holds a user name or token"),
        ("engine: openai, url: 'http://127.0.0.1?key=secret'", "have no space"),
        ("engine: openai, url: 'http://127.0.0.1', served_as: {a: b}", "unknown adapter `a`"),
        ("engine: ./absent.py", "there is no file `./absent.py`"),
        ("engine: vllm, options: {vllm: {chat_template: ./absent}}", "there is no file `./absent`"),
        ("engine: vllm, wheels: 'https://example.org/vllm.zip'", "a wheel's own file name"),
        ("engine: vllm, settings: {atention: x}", "Did you mean `attention`"),
        ("engine: vllm, settings: {rope_scaling: {factor: 2}}", "`rope_scaling` is"),
        ("engine: vllm, settings: {sliding_window: 0}", "`sliding_window` is"),
        ("engine: hf, settings: {autocast: true}", "`autocast` is"),
    ],
)
def test_an_entry_that_cannot_work_is_an_error(project, entry, cause):
    with pytest.raises(InputError, match=":3: ") as raised:
        load_spec(project.spec(f"matrix: [{{{entry}}}]"))
    assert cause in str(raised.value) and "secret" not in str(raised.value)


@pytest.mark.parametrize("path", sorted(SPECS.glob("*.yaml")), ids=lambda path: path.name)
def test_ready_specs_load(path):
    spec = load_spec(path)
    assert spec.matrix and len(spec.cases) >= 3


words = st.sampled_from([*SpecFile.model_fields, *Entry.model_fields, "hf", "good", "1.0", "", "\0", "~x", "<<"])
values = st.recursive(
    words | st.none() | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(key=words, value=values, inside=st.booleans())
def test_any_spec_loads_or_gets_an_error_with_its_place(project, key, value, inside):
    path = project.spec(yaml.safe_dump({"reference": {"engine": "hf", key: value}} if inside else {key: value}))
    with contextlib.suppress(InputError):
        assert load_spec(path).checks
        return
    with pytest.raises(InputError, match=r"matrix\.yaml:\d+: \S"):
        load_spec(path)
