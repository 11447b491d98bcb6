"""Measured tolerances and the adapter's slope, on simulated noise. benchmarks/verdicts has a real model."""

import dataclasses

import pytest

from lora_parity.analysis.scores.calibration import Calibration
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.verdicts.ladder import climb
from lora_parity_harness.protocol import Record
from support.simulated import Model

SEEDS = range(10)


def findings(comparison):
    return climb(comparison, ["base", "adapter"])


def adapter_finding(model, dtype="bfloat16", **fault):
    return findings(model.against_reference(model.run(dtype, **fault)))["adapter"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("effect", [0.12, 2.0])
def test_rounding_alone_agrees(dtype, effect):
    for model in (Model(seed, effect) for seed in SEEDS):
        assert {f.status for f in findings(model.against_reference(model.run(dtype))).values()} == {"agree"}


@pytest.mark.parametrize("scale", [0.8, 1.25])
def test_the_slope_finds_a_wrong_scale_that_the_distance_hides(scale):
    scaled = [adapter_finding(Model(seed), scale=scale) for seed in SEEDS]
    assert all(
        finding.status == "differs" and finding.figures["mean_abs"] < finding.figures["tolerance"]["mean_abs"]
        for finding in scaled
    )
    assert sum(finding.figures["slope"] for finding in scaled) / len(scaled) == pytest.approx(scale, abs=0.02)


def test_the_tolerance_follows_the_models_own_noise():
    quiet, noisy = (adapter_finding(Model(effect=2, noise=noise)) for noise in (0.2, 4))
    assert quiet.status == noisy.status == "agree"
    assert noisy.figures["mean_abs"] > 0.15 > 0.03 > quiet.figures["tolerance"]["mean_abs"]
    assert quiet.figures["tolerance"]["source"] == "measured"


def test_too_weak_an_adapter_is_inconclusive_until_there_are_the_tokens_that_it_asks_for():
    finding = adapter_finding(Model(effect=0.02))
    assert finding.status == "inconclusive"
    assert f"about {finding.figures['tokens_needed']} would do" in finding.reason
    assert adapter_finding(Model(effect=0.02, cases=finding.figures["tokens_needed"] // 26)).status == "agree"


def test_the_spec_overrides_each_tolerance():
    model = Model()
    healthy, scaled = model.run("bfloat16"), model.run("bfloat16", scale=0.8)
    tight = findings(model.against_reference(healthy, bfloat16={"mean_abs": 0.01}))["base"]
    assert (tight.status, tight.figures["tolerance"]["mean_abs"]) == ("differs", 0.01)
    assert tight.figures["tolerance"]["source"] == "spec"
    assert findings(model.against_reference(scaled, bfloat16={"slope": 0.4}))["adapter"].status == "agree"
    assert findings(model.against_reference(scaled, float16={"slope": 0.4}))["adapter"].status == "differs"


@pytest.mark.parametrize(("scale", "status"), [(1, "agree"), (0.7, "differs")])
def test_without_float32_the_spread_calibrates_and_the_slope_stays_unbiased(scale, status):
    model = Model(cases=40)
    reference, rerun, cell = model.run("bfloat16"), model.run("bfloat16"), model.run("bfloat16", scale=scale)
    finding = findings(Comparison(reference, cell, model.cases, Calibration(reference, {"bfloat16": rerun})))["adapter"]
    assert (finding.status, finding.figures["tolerance"]["source"]) == (status, "spread")


@pytest.mark.parametrize("rerun", ["the same", "crashed", "broken", "far off"])
def test_a_rerun_that_shows_no_noise_leaves_the_defaults(rerun):
    model = Model()
    reference = model.run("bfloat16")
    nan = Record("ok", [{"logprobs": [None] * 40}] * 8)
    reruns = {
        "the same": reference,
        "crashed": dataclasses.replace(reference, records={"base_scores": Record("crashed")}),
        "broken": dataclasses.replace(reference, records={"base_scores": nan, "adapter_scores": nan}),
        "far off": model.run("bfloat16", drift=0.1),
    }
    calibration = Calibration(reference, {"bfloat16": reruns[rerun]})
    by_check = findings(Comparison(reference, model.run("bfloat16"), model.cases, calibration))
    assert by_check["base"].figures["tolerance"] == {"mean_abs": 0.15, "max_abs": 2.0, "source": "default"}
    assert by_check["adapter"].status == "inconclusive"
