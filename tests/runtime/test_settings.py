import re

import pytest

import sparktrain as st
from sparktrain.runtime.settings import PREFIX, Settings, parse_bytes
from tests.conftest import ROOT


def read(**values):
    return Settings.read({PREFIX + name: text for name, text in values.items()})


def test_values():
    settings = read(sharedMemory=" FALSE ", portRange="40000-40100", maxRestarts="0", memory="2g")
    assert (settings.links.shared_memory, settings.links.ports) == (False, (40000, 40100))
    assert (settings.max_restarts, settings.memory) == (0, 2**31)


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("1.5s", 1.5), ("250ms", 0.25), ("5min", 300), ("2H", 7200)]
)
def test_times(text, seconds):
    assert read(timeout=text).links.timeout == seconds


@pytest.mark.parametrize(("text", "size"), [("3", 30), ("3b", 3), ("2k", 2048), ("1MB", 2**20)])
def test_sizes(text, size):
    assert parse_bytes(text, unit=10) == size


def test_encryption_follows_sparks_unless_it_is_set():
    on = {"spark.network.crypto.enabled": "true"}
    assert not read().encryption
    assert Settings.read(on).encryption
    assert not Settings.read(on | {PREFIX + "encryption": "false"}).encryption


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("timeout", "0"),
        ("timeout", "-3s"),
        ("timeout", "3 weeks"),
        ("sharedMemory", "yes"),
        ("portRange", "40000"),
        ("portRange", "9-3"),
        ("portRange", "1-70000"),
        ("maxRestarts", "-1"),
        ("memory", "1k"),
        ("memory", "lots"),
    ],
)
def test_a_bad_value_is_refused_with_the_rule(name, text):
    with pytest.raises(st.ConfigurationError, match=f"{PREFIX}{name} must be .*, not '{text}'"):
        read(**{name: text})


def test_a_misspelt_name_is_refused_with_the_nearest():
    with pytest.raises(st.ConfigurationError, match=f"Did you mean {PREFIX}sharedMemory"):
        read(sharedmemory="true")


def test_the_sample_properties_show_the_defaults():
    text = (ROOT / "conf" / "local.properties").read_text()
    shown = dict(re.findall(r"^#?(spark\.\S+)\s+(\S+)$", text, re.MULTILINE))
    Settings.read(shown)
    del shown[PREFIX + "portRange"], shown[PREFIX + "interface"]  # examples: they have no default
    assert PREFIX + "timeout" in shown
    assert Settings.read(shown) == read()
