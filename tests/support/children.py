"""Running a test's function in a new interpreter, where it may hang, crash or change limits."""

import inspect
import json
import os
import signal
import subprocess
import sys
import textwrap

_PRELUDE = "import numpy as np\nimport rabbet as rb\n"


def start(function, *args, **variables):
    """The function sees `np` and `rb`, and imports the rest. `variables` join the environment."""
    source = textwrap.dedent(inspect.getsource(function))
    call = f"result = {function.__name__}(*{args!r})\nimport json\nprint(json.dumps(result))"
    return subprocess.Popen(
        [sys.executable, "-c", f"{_PRELUDE}{source}{call}"],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def result_of(child, timeout=600):
    """What the function returned, by way of JSON."""
    with child:
        try:
            output, errors = child.communicate(timeout=timeout)
        except BaseException:
            child.kill() if sys.platform == "win32" else os.killpg(child.pid, signal.SIGKILL)
            raise
    assert child.returncode == 0, errors
    return json.loads(output.splitlines()[-1])


def in_child(function, *args, **variables):
    return result_of(start(function, *args, **variables))
