import signal
import subprocess
import sys

import pytest

from support.jobs import STEADYSTEP

# As a container's first process is in effect: a signal that it has no handler for does nothing.
DEAF_UNTIL_IT_LISTENS = """
import os, runpy, signal, sys

def interrupt(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        os.kill(os.getpid(), signal.SIGTERM)

signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.addaudithook(interrupt)
runpy.run_path({agent!r}, run_name="__main__")
"""


@pytest.mark.parametrize("module", ["asyncio", "pydantic"])
def test_a_stop_during_its_imports_is_obeyed(module):
    program = DEAF_UNTIL_IT_LISTENS.format(module=module, agent=f"{STEADYSTEP}-agent")
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 128 + signal.SIGTERM
