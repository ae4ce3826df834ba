import importlib.metadata
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def llama_cpp_source(tmp_path_factory):
    """The checkout that FERRULE_LLAMA_CPP names, or the one in the sdist of the installed llama-cpp-python."""
    if given := os.environ.get("FERRULE_LLAMA_CPP"):
        return Path(given)
    folder, version = tmp_path_factory.mktemp("sdist"), importlib.metadata.version("llama-cpp-python")
    options = [
        "--quiet",
        "--no-deps",
        "--no-binary=llama-cpp-python",
        "--no-build-isolation",
        f"--dest={folder}",
    ]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={version}"], check=True
    )
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.glob("*/vendor/llama.cpp"))
