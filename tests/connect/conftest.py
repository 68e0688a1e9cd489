"""A real Connect server. A process can't hold both kinds of session, so these run by themselves."""

import contextlib

import pytest

from tests.connect.servers import connect, start_server


@pytest.fixture(scope="session")
def address(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield start_server(stack, tmp_path_factory.mktemp("connect"), "local[4]")


@pytest.fixture(scope="session")
def spark(address):
    with connect(address) as session:
        yield session
