"""The commands, as installed. `make ship` runs this."""

import sys
from pathlib import Path

from model_support import save_tokenizer, stock_model
from server_support import serving
from support import run

SCRIPTS = Path(sys.executable).parent


def test_writing_an_operator(tmp_path):
    run(SCRIPTS / "ferrule", "new", "fresh", cwd=tmp_path)
    run(SCRIPTS / "ferrulec", "fresh/ops.yaml", "--check", cwd=tmp_path)
    assert (
        "1 passed, 0 failed" in run(SCRIPTS / "ferrule", "check", "fresh", "--cases=8", cwd=tmp_path).stdout
    )


def test_running_a_model(tmp_path):
    stock_model().save_pretrained(tmp_path / "float"), save_tokenizer(tmp_path / "float")
    run(SCRIPTS / "ferrule", "quantize", "float", "-o", saved := str(tmp_path / "int4"), cwd=tmp_path)
    text = run(SCRIPTS / "ferrule", "generate", saved, "--prompt=w3 w4", "--max-new-tokens=6").stdout
    with serving(saved, log=tmp_path / "log") as (_, client):
        answer = client.completions.create(model=saved, prompt="w3 w4", max_tokens=6, temperature=0).choices[
            0
        ]
    assert len(answer.text.split()) == 6 and answer.text.strip() in text
