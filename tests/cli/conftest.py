import pytest


@pytest.fixture(params=["driver", "spark"])
def by_either(request, monkeypatch):
    """Each reader in turn. Left alone, Spark reads only what is large or remote."""
    if request.param == "spark":
        request.getfixturevalue("spark")
        monkeypatch.setattr("sparktrain.files.folders.MOST_DRIVER_BYTES", 0)
    return request.param
