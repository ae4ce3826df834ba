import re

from support import ROOT

PAGES = {page.stem: page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


def commands(page):
    """The lines of its shell blocks."""
    return "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
