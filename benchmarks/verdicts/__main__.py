"""How well verdicts and causes fit the truth, on a real model with injected faults and in healthy pairs."""

import argparse
import re
from pathlib import Path

from huggingface_hub.errors import LocalEntryNotFoundError
from tabulate import tabulate

import places
from awkward import AGREES
from catalogue import BASELINES, BF16, F16, F32, FAULTS, HEALTHY
from measure import measure, measure_awkward
from models import MODELS
from rules import RULES

#: Thresholds were tuned on seed 0.
SEED = 1
DTYPES = (F32, BF16, F16)


def share(results, objects):
    return f"{sum(map(objects, results))} of {len(results)}" if results else "-"


def row(name, faults, healthy, objects):
    caught = [share([r for r in faults if r.trial.dtype == dtype], objects) for dtype in DTYPES]
    return [name, *caught, share(healthy, objects)]


def cause(result):
    return (result.cell["cause"] or {}).get("kind")


def differs(result):
    return result.cell["status"] == "differs"


def named_right(result):
    """A scale counts only if the number is within a tenth of the true one."""
    if not differs(result) or cause(result) != result.trial.cause:
        return False
    if cause(result) != "adapter_scaled":
        return True
    named = re.search(r"about ([\d.]+\d|\d)", result.cell["cause"]["text"])
    return bool(named) and abs(float(named[1]) / float(result.trial.inject.split()[1]) - 1) <= 0.1


def report(results):
    faults, healthy, baselines = ([r for r in results if r.trial in group] for group in (FAULTS, HEALTHY, BASELINES))
    alike = {(r.trial.cases, r.trial.dtype, r.cell["adapter"]): r.cell for r in baselines}
    same, own = [row("lora-parity", faults, healthy, differs)], []
    for name, (rule, dtypes, records) in RULES.items():

        def on_same_scores(r, rule=rule):
            return rule(r.records(r.reference), r.records(r.cell), "adapter_scores")

        def in_own_setup(r, rule=rule, records=records):
            left = r.records(alike[r.trial.cases, r.trial.dtype, r.cell["adapter"]])
            return any(rule(left, r.records(r.cell), record) for record in records)

        same.append(row(name, faults, healthy, on_same_scores))
        own.append(
            row(name, *([r for r in part if r.trial.dtype in dtypes] for part in (faults, healthy)), in_own_setup)
        )
    headers = ["rule", *(f"{dtype} faults caught" for dtype in DTYPES), "false alarms"]
    print("Against the float32 reference:", tabulate(same, headers, "github"), sep="\n\n", end="\n\n")
    print("In each rule's own setup, with both sides in one dtype:", tabulate(own, headers, "github"), sep="\n\n")
    scaled = [r for r in faults if r.trial.inject.startswith("scale")]
    print("\nOnly the adapters that are dropped or scaled, against the float32 reference:\n")
    only = [row("lora-parity", scaled, [], differs)] + [
        row(name, scaled, [], lambda r, rule=rule: rule(r.records(r.reference), r.records(r.cell), "adapter_scores"))
        for name, (rule, _, _) in RULES.items()
    ]
    print(tabulate([line[:-1] for line in only], headers[:-1], "github"))
    print(f"\n{len(faults)} faults of {len({r.trial.cause for r in faults})} kinds, and {len(healthy)} healthy pairs.")
    print(f"Causes named right: {share(faults, named_right)}.")
    print(f"Healthy pairs that are inconclusive: {share(healthy, lambda r: r.cell['status'] == 'inconclusive')}.")
    wrong = [r for r in faults if not named_right(r)] + [r for r in healthy if r.cell["status"] != "agree"]
    for r in wrong:
        where = f"{r.trial.name} ({r.trial.dtype}, {r.trial.cases} cases, {r.cell['adapter']} adapter)"
        print(f"- {where}: {r.cell['status']}: {r.cell['reason']}. Cause: {(r.cell['cause'] or {}).get('text')}")


def report_awkward(cells):
    faults, healthy = ([cell for cell in cells if (cell[1] == AGREES) == fine] for fine in (False, True))
    print("\nAdapters from bug reports and peft's features, in hf, vLLM and SGLang:")
    print(f"Cells with a fault whose status and cause are right: {share(faults, lambda cell: cell[1] == cell[2])}.")
    print(f"False alarms: {share(healthy, lambda cell: cell[2] != AGREES)}.")
    for name, truth, found in cells:
        if found != truth:
            print(f"- {name}: {found}, where the truth is {truth}")


def report_places(model, seed, out):
    (out := out / "places").mkdir(parents=True, exist_ok=True)
    faults = places.planted(MODELS[model].folder(out), seed)
    results = measure(model, [fault.trial for fault in faults], seed, out, checks=["base", "adapter"])
    places.report(faults, [result.cell for result in results])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED, help="chooses the cases and the weak adapter")
    parser.add_argument("--model", choices=MODELS, default="smollm2", help="the one to inject the faults into")
    parser.add_argument("--only", default="", help="a regular expression for `name dtype cases`, or `awkward`")
    parser.add_argument("--out", type=Path, default=Path("results/scratch/bench-verdicts"))
    parser.add_argument("--places", action="store_true", help="score where faults are placed, and not the verdicts")
    given = parser.parse_args()
    if given.places:
        if given.model == "distilgpt2":
            parser.error("--places needs a model whose blocks are named like Llama's")
        report_places(given.model, given.seed, given.out.resolve())
        return
    trials = [t for t in HEALTHY + FAULTS if re.search(given.only, f"{t.name} {t.dtype} {t.cases}")]
    trials = list(filter(MODELS[given.model].takes, trials))
    with_awkward = given.model == "smollm2" and re.search(given.only, "awkward")
    if not (trials or with_awkward):
        parser.error(f"no run's `name dtype cases` matches {given.only!r}")
    baselines = [b for b in BASELINES if any((t.cases, t.dtype) == (b.cases, b.dtype) for t in trials)]
    try:
        if trials:
            report(measure(given.model, baselines + trials, given.seed, given.out.resolve()))
    except LocalEntryNotFoundError:
        print(f"The injected faults are left out: they need {given.model}, which the hub doesn't give.")
    if with_awkward:
        report_awkward(list(measure_awkward(given.out.resolve() / "awkward")))


if __name__ == "__main__":
    main()
