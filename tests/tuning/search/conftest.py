import pytest


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
