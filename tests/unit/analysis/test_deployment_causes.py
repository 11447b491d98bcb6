import pytest

from lora_parity.analysis.causes.deployment import DeploymentRule
from lora_parity.results.findings import Finding
from lora_parity.results.wording import coded_cause
from support.records import output, side


@pytest.mark.parametrize(
    ("trained", "code"), [("temperature=0.7", None), ("repetition_penalty=1.3", "sampling_default")]
)
def test_a_running_server_has_unknown_defaults_so_only_the_trainers_penalty_explains_other_answers(trained, code):
    rule = DeploymentRule({"sampling_default": coded_cause("sampling_default", trained=trained)}, frozenset())
    server = side(greedy=[output([5, 7])] * 2)
    cause = rule.revised_cause(side(), server, "greedy", Finding("differs"), None)
    assert (cause and cause.code) == code
