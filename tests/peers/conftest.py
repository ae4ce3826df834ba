import pytest

from ferrule_bench.llama_cpp_converter import find_source


@pytest.fixture(scope="session")
def llama_cpp_source(tmp_path_factory):
    return find_source(tmp_path_factory.mktemp("sdist"))
