import pytest

import scripted
from server_support import serving


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    log = tmp_path_factory.mktemp("scripted") / "log"
    with serving(*scripted.TEMPLATES, log=log, program=[scripted.__file__]) as (process, client):
        yield client
    assert process.returncode == 0, log.read_text()
    assert all("not finite" in part for part in log.read_text().split("Traceback")[1:]), log.read_text()
