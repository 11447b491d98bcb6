import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_parity.core.errors import InputError
from lora_parity.spec.pins import read_pins

PINS = {"torch": "2.0.0", "sentence-transformers": "2.2.2", "peft": "0.4.0"}
COMMIT = "git+https://example.org/peft.git@0123abc"

FORMS = {
    "freeze": "# comment\npeft==0.4.0  # old\nsentence_transformers == 2.2.2\n\ntorch==2.0.0+cu117\n",
    "hashes": "peft==0.4.0 \\\n    --hash=sha256:ab \\\n    --hash=sha256:cd\n    # via x\ntorch==2.0.0\n"
    "sentence-transformers[a,b]==2.2.2 ; python_version >= '3.8'\npywin32==306; sys_platform == 'win32'",
    "list": "Package               Version\n--------------------- -----------\npeft                  0.4.0\n"
    "sentence-transformers 2.2.2\ntorch                 2.0.0+cu117\n\n[notice] A new release of pip: 23.2 -> 24.0\n",
    "json": '[{"name": "peft", "version": "0.4.0"}, {"name": "torch", "version": "2.0.0"},\n'
    '{"name": "sentence-transformers", "version": "2.2.2"}]',
    "conda": "# packages in environment at /opt/conda:\n#\n# Name  Version  Build  Channel\n"
    "_libgcc_mutex  0.1  main\nopenssl  3.0.13  h7f8727e_0\npeft  0.4.0  pypi_0  pypi\npython  3.10.14  h955ad1f_1\n"
    "pytorch  2.0.0  py3.10_cuda11.7_cudnn8.5.0_0  pytorch\npytorch-mutex  1.0  cuda  pytorch\n"
    "sentence-transformers  2.2.2  pyhd8ed1ab_0  conda-forge\ntzdata  2024a  h04d1e81_0\n",
    "conda export": "zlib=1.2.13=h5eee18b_0\npeft=0.4.0=pypi_0\npytorch=2.0.0=py3.10_cpu_0\n"
    "sentence-transformers=2.2.2=pypi_0",
    "one line": "torch==2.0.0 Sentence_Transformers==2.2.2 peft==v0.4.0",
    "commas": "torch: 2.0.0, sentence-transformers:2.2.2; peft 0.4.0",
    "bullets": "- `torch`: 2.0.0\n* sentence-transformers = 2.2.2\n3. peft\t0.4.0\nPython: 3.10\nCUDA 11.7",
    "command": "pip install \"torch==2.0.0\" 'peft==0.4.0' \\\n  sentence-transformers==2.2.2",
    "prose": "It worked with torch==2.0.0, peft==0.4.0 and sentence-transformers==2.2.2.",
    "wheel": "torch @ https://example.org/torch-2.0.0%2Bcu117-cp310-cp310-linux_x86_64.whl#sha256=ab\n"
    "[pip3] peft==0.4.0\n[conda] sentence-transformers 2.2.2 pypi_0 pypi",
    "collect_env": "Collecting environment information...\nPyTorch version   : 2.0.0+cu117\nCMake version: 3.29.3\n"
    "Python version: 3.10.12 (main) [GCC 11.4.0]\nNvidia driver version: 535.1\nBogoMIPS: 5000.00\nStepping: 7\n"
    "[pip3] torch==2.0.0\n[conda] sentence-transformers 2.2.2 pypi_0 pypi\n[conda] Could not collect\n"
    "PEFT Version : 0.4.0 (git sha: 0123abc)\nROCM Version: Could not collect\nNCCL_VERSION=2.17.1",
    "check_env": "Python: 3.10.12 (main)\nCUDA available: True\nGPU 0: NVIDIA H100\nGPU 0 Compute Capability: 9.0\n"
    "CUDA Driver Version: 535.1\nPyTorch: 2.0.0+cu117\npeft: 0.4.0\nsentence_transformers: 2.2.2\n"
    "litellm: Module Not Found\nulimit soft: 1048576",
    "transformers env": "- `peft` version: 0.4.0\n- Platform: Linux-5.15\n- Python version: 3.10.12\n"
    "- Sentence_transformers version: 2.2.2\n- PyTorch version (GPU?): 2.0.0+cu117 (True)\n"
    "- Jax version: not installed",
    "poetry show": "peft                  0.4.0  Fine-tuning of 7 kinds, with PyTorch 2.0\n"
    "sentence-transformers (!) 2.2.2  Multilingual text embeddings\ntorch  2.0.0  Tensors: and more",
    "uv tree": "Using Python 3.11.7 environment at: .venv\n"
    "peft v0.4.0\n├── torch v2.0.0\nsentence-transformers v2.2.2\n"
    "│   └── torch v2.0.0 (*)\n(*) Package tree already displayed",
    "uv.lock": """version = 1
[[package]]
name = "mine"
version = "0.1.0"
source = { editable = "." }
[[package]]
name = "peft"
version = "0.4.0"
source = { registry = "https://example.org/simple" }
[[package]]
name = "sentence-transformers"
version = "2.2.2"
[[package]]
name = "torch"
version = "2.0.0+cu117"
resolution-markers = ["sys_platform == 'linux'"]
[[package]]
name = "torch"
version = "2.2.2"
resolution-markers = ["sys_platform == 'darwin'"]
""",
}


@pytest.fixture
def read(tmp_path):
    def call(text, encoding="utf-8"):
        (tmp_path / "pins").write_bytes(text.encode(encoding))
        return read_pins(tmp_path / "pins")

    return call


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pins_however_it_is_saved(read, form):
    assert read(FORMS[form]).pins == PINS
    assert read(FORMS[form].replace("\n", "\r\n"), "utf-16").pins == PINS
    assert read(FORMS[form], "utf-8-sig").pins == PINS


@pytest.mark.parametrize(
    "text",
    [
        f"peft @ {COMMIT}",
        f"-e {COMMIT}#egg=peft",
        '[[package]]\nname = "peft"\nsource = { git = "https://example.org/peft.git?rev=main#0123abc" }',
    ],
)
def test_a_commit_is_used(read, text):
    assert read(text).pins == {"peft": COMMIT}


@pytest.mark.parametrize(
    "line",
    [
        "-e .",
        "mine @ file:///work/mine",
        "mine 0.1.0 /home/me/mine",
        "vllm>=0.3",
        "vllm",
        "vllm==0.3.*",
        "-r other.txt",
        "--extra-index-url https://me:secret@example.org/simple",
        "peft @ git+https://secret@example.org/peft.git@abc",
        "peft @ git+https://example.org/peft.git",
    ],
)
def test_what_is_not_used_is_skipped_aloud_and_without_secrets(read, line):
    pin_file = read(f"torch==2.0.0\n{line}")
    (note,) = pin_file.notes
    assert pin_file.pins == {"torch": "2.0.0"} and "pins:2: skipped" in note and "secret" not in note


def test_a_build_suffix_is_dropped_aloud(read):
    assert "own build stands in for torch 2.0.0+cu117" in read(FORMS["freeze"]).notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "pins no package"),
        ("torch==2.0.0\nTorch==2.1.2", r"pins:2: torch is 2.1.2 here, but 2.0.0 at .*pins:1"),
        ("[[package]]\nname = ", "not a lock file"),
        ('[{"name": "torch"}]', "not a JSON list of names and versions: an entry has no 'version'"),
        ('[{"name": null, "version": "1"}]', "a value is of the wrong kind"),
    ],
)
def test_a_bad_file_gets_its_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


PIECES = [
    "torch",
    "==",
    ":",
    "2.0",
    "+cu117",
    " ",
    "\n",
    ",",
    "@",
    "git+https://a/b",
    "-e ",
    "#",
    "[",
    "]",
    ";",
    "é",
    "{",
]


@given(st.lists(st.sampled_from([*PIECES, "[[package]]\n", 'name = "a"\n', "source = 1\n", "os_name", ".whl"])))
def test_any_text_gives_pins_or_a_clear_error(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any"
    path.write_text("".join(pieces), "utf-8")
    try:
        assert read_pins(path).pins
    except InputError as error:
        assert str(error).startswith(str(path))


def test_vllms_own_version_is_taken_from_its_report(read):
    pin_file = read("PyTorch version: 2.3.0\nCPU(s): 64\n[pip3] transformers==4.42.3\nvLLM Version: 0.5.1\n")
    assert (pin_file.pins, pin_file.notes) == ({"torch": "2.3.0", "transformers": "4.42.3", "vllm": "0.5.1"}, [])
