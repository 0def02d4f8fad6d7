"""An engine with the wrong vLLM is told so before anything is imported from it."""

import sys
from types import SimpleNamespace

import pytest

import epd_connector


@pytest.mark.parametrize("name", ["EPDEncoderConnector", "EPDKVConnector", "RequireClusterKey"])
@pytest.mark.parametrize("version", ["0.34.2", "0.36.0rc1", "0.350.0", "1.35.0"])
def test_an_unsupported_vllm_is_named_with_the_supported_range(monkeypatch, name, version):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    with pytest.raises(RuntimeError) as refusal:
        getattr(epd_connector, name)
    assert f"needs vLLM >=0.35.0,<0.36, but this engine has vLLM {version}" in str(refusal.value)


@pytest.mark.parametrize(
    ("version", "warns"),
    [("0.35.0", False), ("0.35.1rc1.dev5+g1a2b", False), ("0.35.0+cpu", False), ("0.1.dev1+g1a2b", True)],
)
def test_patch_releases_start_and_an_untagged_build_gets_a_warning(monkeypatch, version, warns):
    warnings = []
    monkeypatch.setattr(
        "epd_connector.contracts.versions.logger", SimpleNamespace(warning=lambda *parts: warnings.append(parts))
    )
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    assert epd_connector.RequireClusterKey.__name__ == "RequireClusterKey"
    assert bool(warnings) == warns
