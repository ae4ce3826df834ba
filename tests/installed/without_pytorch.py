"""Run by `make ship`, in a new environment that has only the `run` extra."""

import importlib.util
import json
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import numpy

import ferrule

SAMPLES = Path(__file__).parents[1] / "releases/image-1"

assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("transformers")
size = sum(path.lstat().st_size for path in Path(sys.prefix).rglob("*"))
print(f"The environment with no PyTorch has {size / 1e6:.0f} MB.")
assert size < 300e6

vectors = ferrule.load_model(SAMPLES / "encoder").embed(["w5 w9 w2 w7 w1 w8", "w3 w3 w6 w4"])
numpy.testing.assert_allclose(vectors.ravel(), numpy.fromfile(SAMPLES / "encoder/expected", "f"), atol=1e-5)
logits = numpy.fromfile(SAMPLES / "decoder/expected", "f").reshape(2, 6, -1)
assert ferrule.load_model(SAMPLES / "decoder").generate([5, 9, 2], 1) == [logits[0, 2].argmax()]

command = Path(sys.executable).with_name("ferrule")
with tempfile.TemporaryDirectory() as scratch:
    refused = subprocess.run(
        [command, "export", SAMPLES / "decoder", "-o", scratch], capture_output=True, text=True
    )
assert refused.returncode and "`models` extra" in refused.stderr and "Traceback" not in refused.stderr, (
    refused.stderr
)
assert "not installed" in subprocess.run([command, "info"], capture_output=True, text=True, check=True).stdout

with subprocess.Popen(
    [command, "serve", SAMPLES / "encoder", "--port=0"], stderr=subprocess.PIPE, text=True
) as server:
    try:
        url, opener = (
            server.stderr.readline().split()[-1],
            urllib.request.build_opener(urllib.request.ProxyHandler({})),
        )
        served = json.load(opener.open(f"{url}/embeddings", b'{"input": "w3 w3 w6 w4"}'))["data"][0][
            "embedding"
        ]
    finally:
        server.terminate()
numpy.testing.assert_allclose(served, vectors[1], atol=1e-5)
