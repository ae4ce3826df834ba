import re
import shlex

import pytest

from support import ROOT, cli, ferrulec, python


@pytest.mark.slow
def test_the_tutorial_works_as_written(tmp_path):
    text = (ROOT / "docs/tutorial.md").read_text()
    (tmp_path / "norm").mkdir()
    for name, contents in re.findall(r"^`(norm/[\w.]+)`:\n\n```\w+\n(.*?)^```", text, re.M | re.S):
        (tmp_path / name).write_text(contents)
    last = dict(re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S))
    check = shlex.split(last["sh"])[1:]
    assert cli(*check, cwd=tmp_path).stdout.endswith("2 passed, 0 failed\n")
    assert python(last["python"], cwd=tmp_path).stdout == last["text"]

    source = tmp_path / "norm/norm.c"
    source.write_text(source.read_text().replace("d < a->D", "d <= a->D", 1))
    assert (
        "write out of bounds" in cli(*check, "--op=rms_norm", "--cases=4", cwd=tmp_path, check=False).stdout
    )


def test_the_readmes_operator_works_as_written(tmp_path):
    blocks = {}
    for language, contents in re.findall(
        r"^```(\w+)\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S
    ):
        blocks.setdefault(language, contents)
    (tmp_path / "ops.yaml").write_text(blocks["yaml"])
    (tmp_path / "scale.c").write_text(blocks["c"])
    assert (
        python(blocks["python"] + "print(y.tolist())", cwd=tmp_path).stdout
        == "[[0.0, 1.0, 2.0], [0.0, 1.0, 2.0]]\n"
    )


def test_each_example_in_the_manifest_reference_compiles(tmp_path):
    examples = re.findall(
        r"^```yaml\n(- func: .*?)^```", (ROOT / "docs/manifest.md").read_text(), re.M | re.S
    )
    (tmp_path / "ops.yaml").write_text("namespace: manual\nops:\n" + "".join(examples))
    assert len(examples) >= 10 and ferrulec(tmp_path / "ops.yaml", "--check").stderr == ""
