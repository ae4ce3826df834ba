import importlib.util
import sys

import pytest

from support import ROOT

spec = importlib.util.spec_from_file_location("operator_docs", ROOT / "tools/operator_docs.py")
tool = importlib.util.module_from_spec(spec)
spec.loader.exec_module(tool)


@pytest.mark.parametrize(
    ("words", "markdown"),
    [
        ("a*b*c and `a*b`", r"a\*b\*c and `a*b`"),
        ("start_pos, _x_ and put_", r"start_pos, \_x\_ and put\_"),
        ("<b> &lt; x[i](j) ` |", r"\<b\> \&lt; x[i]\(j) \` \|"),
        ("# one\n  line", r"\# one line"),
        ("- 1. a", r"\- 1. a"),
        ("1. a", r"1\. a"),
    ],
)
def test_manifest_text_stays_text(words, markdown):
    assert tool.text(words) == markdown


def complaints(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["operator_docs", *arguments])
    with pytest.raises(SystemExit) as ended:
        tool.main()
    return ended.value.code or ""


def test_a_stale_page_or_table_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(tool, "PAGE", page := tmp_path / "operators.md")
    complaints(monkeypatch)
    assert "stale" not in complaints(monkeypatch, "--check")
    page.write_text(page.read_text().replace("dense_last nocopy", "dense_last"))
    assert "operators.md is stale" in complaints(monkeypatch, "--check")
    monkeypatch.setattr(tool, "UPSTREAM", table := tmp_path / "names.md")
    table.write_text("{atention}")
    found = complaints(monkeypatch)
    assert "refers to atention" in found and "lacks llama::custom_sdpa" in found
