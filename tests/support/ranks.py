"""Running Python on several local MPI ranks."""

import inspect
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# The launcher must be that of the library which mpi4py loads, and both come with the test extra.
_MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
_SCRIPT = """
import pickle, runpy
from rabbet import distributed
result = runpy.run_path({file!r})[{name!r}]()
with open(f"{folder}/{{distributed.rank()}}", "wb") as file:
    pickle.dump(result, file)
"""


def start(ranks, *arguments, cwd=None):
    """`python *arguments`, on so many ranks."""
    folders = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    variables.pop("RABBET_THREADS", None)
    return subprocess.Popen(
        [_MPIEXEC, "-n", str(ranks), sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finished(job):
    """The status, the output and the errors. A job that hangs fails the test."""
    with job:
        try:
            output, errors = job.communicate(timeout=300)
        except BaseException:
            job.terminate()
            raise
    return job.returncode, output, errors


def on_ranks(ranks, function):
    """What a test file's function returns on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        file, name = inspect.getfile(function), function.__name__
        script = _SCRIPT.format(file=file, name=name, folder=folder)
        status, _, errors = finished(start(ranks, "-c", script))
        assert status == 0, errors
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]
