import pytest


@pytest.fixture(scope="session")
def s3(s3):
    """With one session for all folders, since each new one reads botocore's large tables again."""
    from aiobotocore.session import AioSession

    return s3 | {"session": AioSession()}
