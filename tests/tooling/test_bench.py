import json

import pytest
import torch

import ferrule_bench
from ferrule.cli import main
from ferrule_bench import operators
from support import raises


@pytest.mark.parametrize("row", operators.ROWS, ids=lambda row: row.name)
def test_every_eager_peer_does_the_same_work(row):
    with torch.inference_mode():
        work = row.work(*row.shapes[-1])
        operators.check_agreement(row.name, work, work.eager)


def test_a_peer_that_skips_the_work_is_caught():
    row = next(row for row in operators.ROWS if row.name == "bgmv-expand-bfloat16")
    with raises("Ferrule and idle differ"):
        operators.check_agreement(row.name, row.work(*row.shapes[-1]), {"idle": lambda *_: None})


@pytest.mark.slow
def test_the_linear_suite_gives_size_and_error_beside_speed(tmp_path):
    path = tmp_path / "linear.json"
    assert main(["bench", "linear", "--quick", "--op", "int4", "--op", "many", "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["linear"]
    assert len(rows) == 2 and all(
        4 < r["bits"] < 4.5 and 0.05 < r["error"] < 0.1 and r["GOP/s"] for r in rows
    )


@pytest.mark.slow
def test_the_hosts_suite_times_one_kernel_in_each(tmp_path):
    assert main(["bench", "hosts", "--quick", "--json", str(tmp_path / "hosts.json")]) == 0
    results = json.loads((tmp_path / "hosts.json").read_text())
    assert [[*times] for times in results["large"].values()] == [
        ["PyTorch", "NumPy", "JAX", "ONNX Runtime"]
    ] * 3


def test_outside_a_library_it_runs_the_suites(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert main(["bench", "--op", "vocab", "--json", "times.json"]) == 0
    results = json.loads((tmp_path / "times.json").read_text())["results"]
    assert [row["shape"] for row in results] == ["4096 int64", "3001 int64"]
    assert "| vocabulary-mask | 4096 int64 |" in capsys.readouterr().out
    assert main(["bench", "operators", "--op", "nothing"]) == 1
    assert "no row starts with 'nothing'" in capsys.readouterr().err
    monkeypatch.setattr(ferrule_bench, "run", lambda suites, *_: suites)
    assert main(["bench"]) == list(ferrule_bench.SUITES)
