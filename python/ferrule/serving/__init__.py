"""`ferrule serve`: OpenAI's API over the engine. docs/serving.md describes it."""

import importlib.util

_NEEDS = "fastapi", "llguidance", "prometheus_client", "uvicorn"
if not all(map(importlib.util.find_spec, _NEEDS)):
    raise ModuleNotFoundError(f"ferrule serve needs {', '.join(_NEEDS)}; install Ferrule's `run` extra")
