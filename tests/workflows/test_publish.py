"""Reports and repro folders from whole runs, with a fake engine."""

import json

import pytest

from lora_parity.results.folder import Results
from lora_parity.workflows.publish import report

PROMPT = "my private prompt"


def test_results_read_back_whole_and_merge_to_what_one_run_finds(run_spec, tmp_path):
    def spec(versions):
        return f"adapters: {{a: good}}\nmatrix: [{{engine: vllm, packages: {{vllm: {versions}}}}}]"

    whole = run_spec(spec("[1.0.0, 1.1.0, 1.2.0]"))
    assert Results.read(tmp_path / "out").matrix == whole
    assert [(cell.profile.mean[0], len(cell.outputs)) for cell in whole.cells[1:]] == [(0, 1), (0.5, 1), (0, 1)]
    for name, versions in (("odd", "1.1.0"), ("even", "[1.0.0, 1.2.0]")):
        run_spec(spec(versions))
        (tmp_path / "out").rename(tmp_path / name)
    merged = report([tmp_path / "odd", tmp_path / "even"], tmp_path / "site")[tmp_path / "site"]
    keys = ("before", "after", "change", "check", "exact", "also_moved", "cells")
    assert [[getattr(b, key) for key in keys] for b in merged.boundaries] == [
        [getattr(b, key) for key in keys] for b in whole.boundaries
    ]
    assert len(merged.boundaries) == 2


@pytest.mark.parametrize("job", ["run", "bisect"])
def test_redacted_results_quote_no_prompt_output_or_id(command, project, tmp_path, job):
    (project.folder / "cases.jsonl").write_text(json.dumps({"prompt": PROMPT}))
    faults = "tokens if lib >= 1.1; generation if lib >= 1.1"
    spec = project.spec(
        "generation: {num_beams: 2, max_new_tokens: 6}\nstress: none\nreference: {engine: hf}\n"
        f"matrix: [{{engine: hf, packages: {{lib: ['1.0', '1.1']}}, env: {{FAULTS: '{faults}'}}}}]"
    )
    ends = ["--package=lib", "--good=1.0", "--bad=1.1", "--all"] if job == "bisect" else []
    assert command(job, spec, *ends, "--out", "whole")[0] == 0
    code, out, _ = command("report", "whole", "--out", "site", "--redact")

    def quoted(folder, more=""):
        text = more + "".join(path.read_text() for path in (tmp_path / folder).rglob("*") if path.is_file())
        return [words for words in (PROMPT[:8], "RRRR", "SSSS", "109, 121") if words in text]

    assert (code, len(quoted("whole")), quoted("site", out)) == (0, 4, [])
    assert "prompt ids differ in 1 of 1 cases" in out
    assert (
        command("explain", "site", json.loads((tmp_path / "site/matrix.json").read_text())["cells"][-1]["id"])[0] == 0
    )
