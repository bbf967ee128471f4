import pytest

from tests.runtime import few_tokens


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return few_tokens.build(tmp_path_factory.mktemp("few-tokens"))
