import json

from lora_parity.analysis.judge import Judge, Wanted
from lora_parity.analysis.verdict import climb
from lora_parity.spec.load import load_spec
from support.simulated import Model


def test_judging_returns_the_records_that_it_wants_until_it_has_them(project):
    model = Model(effect=2, cases=2, tokens=200)
    judge, asked = Judge(load_spec(project.spec("")), ["float32"]), []

    def settled(ask):
        while isinstance(answer := ask(), Wanted):
            asked.append(answer)
            judge.supplied[answer] = model.run(
                answer.dtype, json.loads(answer.changes or "{}").get("lora_alpha", 16) / 16
            )
        return answer

    left, right = model.run(), model.run("bfloat16", scale=2)
    comparison = settled(lambda: judge.comparison(left, right, "a"))
    assert asked == [Wanted("a", "float32"), Wanted("a", "bfloat16")]
    verdict = settled(lambda: judge.verdict(comparison, climb(comparison, ["base", "adapter"]), "a"))
    assert json.loads(asked[-1].changes) == {"lora_alpha": 32}
    assert verdict.findings["adapter"].cause.fields["factor"] == 2
