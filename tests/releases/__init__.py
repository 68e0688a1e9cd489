from tests.conftest import ROOT

# What `record.py` stored with each release, by its commit. Both call themselves 0.1.0.
RELEASES = {
    "bb0b9a7": ROOT / "tests/fixtures/release-0.1.0",
    "59c6341": ROOT / "tests/fixtures/release-59c6341",
}
