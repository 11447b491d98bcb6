import pytest

from lora_parity_harness.engines import http_api
from lora_parity_harness.engines.command_line import flags
from lora_parity_harness.engines.http_api import Api, Rejected
from lora_parity_harness.engines.openai import names_to_record
from support.api import serving_api


@pytest.fixture
def server(monkeypatch):
    with serving_api("right") as server:
        server.pauses = []
        monkeypatch.setattr(http_api.time, "sleep", server.pauses.append)
        yield server


def test_a_busy_or_failing_server_is_tried_again_after_the_pause_that_it_asks_for(server):
    server.errors += [(429, {"Retry-After": "7"}), (503, {}), (429, {"Retry-After": "9999"})]
    assert Api(server.url, "right").call("/v1/models")["data"][0] == {"id": "plain"}
    assert server.pauses == [7, 2, 60]


def test_the_tries_are_limited(server):
    server.errors += [(500, {})] * 9
    with pytest.raises(ConnectionError, match="HTTP 500: not now"):
        Api(server.url).call("/v1/models")
    assert len(server.asked) == 5


@pytest.mark.parametrize("status", [400, 404, 501, 302])
def test_a_rejection_or_a_redirect_is_final(server, status):
    server.errors.append((status, {"Location": f"{server.url}/elsewhere"}))
    with pytest.raises(Rejected):
        Api(server.url, "right").call("/v1/models")
    assert server.asked == ["/v1/models"]


def test_a_wrong_key_is_named_and_not_shown(server):
    with pytest.raises(PermissionError, match="Bearer <key> is wrong"):
        Api(server.url, "secret").call("/v1/models")


@pytest.mark.parametrize(("prefix", "asked"), [("", "tuned-25"), ("plain:", "plain:tuned-25"), ("plain:", "tuned-25")])
def test_the_adapter_that_is_asked_for_is_recorded_however_many_the_server_lists(prefix, asked):
    names = [f"{prefix}tuned-{number}" for number in range(30)]
    assert names_to_record(names, [asked]) == [*names[:10], names[25]]


def test_arguments_as_flags():
    arguments = {"a_b": True, "off": False, "on_by_default": False, "many": ["x", 1], "config": {"k": None}, "n": 0}
    expected = ["--a-b", "--no-on-by-default", "--many", "x", "1", "--config", '{"k": null}', "--n", "0"]
    assert flags(arguments, ["on_by_default"]) == expected
