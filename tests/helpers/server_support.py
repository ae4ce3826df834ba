import contextlib
import re
import signal
import subprocess
import sys

import openai


@contextlib.contextmanager
def serving(*arguments, log):
    """On a free port of loopback. Gives the process and a client."""
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "ferrule", "serve", *map(str, arguments), "--port", "0"], stderr=file
        )
    try:
        while not (found := re.search(r"Serving .* at (\S+)", log.read_text())):
            with contextlib.suppress(subprocess.TimeoutExpired):
                raise AssertionError(f"it ended with {process.wait(0.1)}: {log.read_text()}")
        yield process, openai.OpenAI(base_url=found[1], api_key="none", max_retries=0, timeout=120)
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(20)
        finally:
            process.kill()
