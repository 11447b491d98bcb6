"""The index, proxy and certificates that a user has given pip or uv are used by this tool too."""

import pytest

from lora_parity.envs.installer_settings import installer_settings
from lora_parity.spec.load import load_spec
from lora_parity.workflows.plan import plan

SPEC = "reference: {engine: hf, packages: {transformers: 5.0.0, only-here: '1.0'}}"


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("PIP_CONFIG_FILE", "[global]\nindex-url = {root}/simple\n[install]\nextra_index_url =\n  {root}/cu129\n"),
        ("UV_CONFIG_FILE", '[[index]]\nurl = "{root}/cu129"\n[[index]]\nurl = "{root}/simple"\ndefault = true\n'),
    ],
)
def test_indexes_in_pips_and_uvs_files_are_used(project, monkeypatch, tmp_path, index_server, variable, text):
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    monkeypatch.delenv("UV_NO_CONFIG")
    (tmp_path / "settings.toml").write_text(text.format(root=index_server.url.removesuffix("/simple")))
    monkeypatch.setenv(variable, str(tmp_path / "settings.toml"))
    (cell,) = plan(load_spec(project.spec("checks: [tokens]\n" + SPEC)))["cells"]
    assert (cell["status"], cell["packages"]["only-here"]) == ("planned", "1.0")


def test_pips_proxy_and_certificates_reach_uv_and_the_tools_own_requests(monkeypatch, index_server):
    for name in ("SSL_CERT_FILE", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    proxy = index_server.url.removesuffix("/simple")
    monkeypatch.setenv("PIP_PROXY", proxy)
    monkeypatch.setenv("PIP_CERT", "/company.pem")
    assert installer_settings().for_uv().items() >= {"SSL_CERT_FILE": "/company.pem", "HTTPS_PROXY": proxy}.items()
    installer_settings().session().get(f"{proxy}/page")
    # Only a proxy is asked for a whole address.
    assert index_server.asked[-1] == f"{proxy}/page"
    with pytest.raises(OSError, match=r"/company\.pem"):
        installer_settings().session().get(proxy.replace("http", "https"))
