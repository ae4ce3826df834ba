import gc
import itertools
import os
import signal

import pytest
import torch
from hypothesis import settings

import ferrule
import sweep
from support import ROOT, Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it

collect_ignore = ["peers", "clients", "golden", "abi1", "installed", "devices"]
_numbers = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    os.environ["FERRULE_CACHE_DIR"] = os.environ.get("FERRULE_TEST_CACHE_DIR") or str(
        tmp_path_factory.mktemp("ferrule-cache")
    )
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor-cache"))
    if not os.environ.get("FERRULE_TEST_CHECKPOINTS"):
        os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    """Imports leave a million objects, which each full collection would visit again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def zoo():
    return ferrule.load(ROOT / "tests/zoo")


@pytest.fixture(scope="session")
def demo():
    return ferrule.load(ROOT / "examples/scale_rows")


@pytest.fixture
def project(tmp_path):
    """A one-operator library with a namespace of its own."""
    return Project(tmp_path / "project", f"project{next(_numbers)}")


@pytest.fixture(params=ferrule.cpu_tiers(experimental=True))
def tier(request):
    before = ferrule.cpu_tier()
    ferrule.set_cpu_tier(request.param)
    yield request.param
    ferrule.set_cpu_tier(before)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def pytest_terminal_summary(terminalreporter):
    if os.environ.get("FERRULE_TEST_SWEEP"):
        found = [pair for report in terminalreporter.getreports("passed") for pair in report.user_properties]
        runs, exports = (dict(row for own, row in found if own == key) for key in ("architecture", "export"))
        for line in sweep.summary(runs, exports):
            terminalreporter.line(line)
        if not (terminalreporter.config.option.keyword or terminalreporter.getreports("failed")):
            (ROOT / "docs/architectures.md").write_text(sweep.page(runs, exports))


@pytest.fixture
def steady_drafts(monkeypatch):
    """Engines keep their usual costs. By the clock, a tiny model's drafts would seldom pay."""
    from ferrule._run.engine import Engine

    start = Engine.__init__
    monkeypatch.setattr(
        Engine, "__init__", lambda *given, **options: start(*given, **options | {"lockstep": True})
    )
