"""Eight prompts of each kind, for timing drafts. The texts and the code are Python's own."""

from __future__ import annotations

import importlib
import inspect
import textwrap

_CHAT = (
    "Why does bread go stale faster in the fridge?",
    "Plan a rainy weekend in a small town for two adults and a child.",
    "What should I think about before I adopt an older dog?",
    "Explain to a ten-year-old how a lock and its key work.",
    "Write a short note to a neighbour whose tree drops leaves in my gutter.",
    "How do tides differ between an ocean and a lake, and why?",
    "I keep putting off a dull task. What could help?",
    "Tell me a story about a lighthouse keeper who is afraid of the dark.",
)
_NEW_CODE = (
    "merges overlapping intervals",
    "counts the words in each file of a folder",
    "finds the shortest path through a maze, given as a list of strings",
    "converts a Roman numeral to an integer, and raises on a bad one",
    "retries a function with a growing delay",
    "reads a CSV file and prints the mean of each numeric column",
    "checks whether brackets are balanced",
    "groups a list of words into anagrams",
)
_QUESTIONS = {
    "assert": "What is the assert statement equivalent to, and when is it left out?",
    "break": "Where may a break statement occur, and what happens to a finally clause?",
    "del": "What does deleting a name do, and what if the name is unbound?",
    "global": "What does the global statement mean, and what does it forbid?",
    "truth": "Which objects count as false?",
    "while": "When does the else clause of a while loop run?",
    "return": "What does return do in a generator, and inside a try statement?",
    "lambda": "What does a lambda expression give, and what can it not contain?",
}
_EDITS = {
    "colorsys:rgb_to_hsv": "Rename maxc to largest and minc to smallest",
    "bisect:insort_left": "Add type annotations",
    "textwrap:indent": "Rename predicate to keep",
    "posixpath:split": "Rename p to path",
    "fnmatch:filter": "Raise a ValueError if pat is empty",
    "calendar:timegm": "Add a comment before each calculation",
    "string:capwords": "Make the default separator a space",
    "shlex:quote": "Raise a TypeError unless s is a string",
}


def _source(name: str) -> str:
    """`bisect` replaces its functions with C, so the text comes from the module."""
    module, function = name.split(":")
    text = inspect.getsource(importlib.import_module(module))
    return "".join(inspect.getblock(text[text.index(f"def {function}(") :].splitlines(keepends=True)))


def prompts() -> dict[str, list[str]]:
    topics = importlib.import_module("pydoc_data.topics").topics
    return {
        "chat": [*_CHAT],
        "new code": [f"Write a Python function that {task}." for task in _NEW_CODE],
        "answers from a text": [
            f"{textwrap.shorten(topics[name], 1000)}\n\nAnswer from the text above. {question}"
            for name, question in _QUESTIONS.items()
        ],
        "editing code": [
            f"```python\n{_source(name)}```\n\n{edit}, and give the whole function."
            for name, edit in _EDITS.items()
        ],
    }
