from tests.cli.conftest import by_either  # noqa: F401
