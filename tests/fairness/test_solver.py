import os
import subprocess
import sys

import pytest

# HiGHS prints only on some problems and in some versions, so a stand-in prints as it does.
PROGRAM = """
import ctypes, os, numpy as np, scipy.optimize
from secure_dbfed.fairness.threshold_problem import ThresholdProblem

c, milp = ctypes.CDLL(None), scipy.optimize.milp

def noisy(*arguments, **options):
    os.write(1, b"unbuffered ")
    c.printf(b"buffered ")
    {fault}
    return milp(*arguments, **options)

scipy.optimize.milp = noisy
c.printf(b"before ")
{preparation}
cells = np.full((2, 2), 0.25)
problem = ThresholdProblem(cells, np.full((1, 2, 2, 2), 0.25), cells, (0, 1), np.full(2, np.nan))
try:
    problem.best_thresholds(0.1, 1)
except KeyboardInterrupt:
    pass
c.printf(b"after")
"""

pytestmark = pytest.mark.skipif(os.name != "posix", reason="loads the C library as POSIX does")


def output_of(program):
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, capture_output=True, check=True, env=buffered).stdout


@pytest.mark.parametrize("fault", ["", "raise KeyboardInterrupt"])
def test_the_solver_writes_nothing_and_the_callers_output_is_kept(fault):
    assert output_of(PROGRAM.format(fault=fault, preparation="")) == b"before after"


def test_it_solves_in_a_process_without_standard_output():
    closed = "os.close(1); scipy.optimize.milp = milp"
    assert output_of(PROGRAM.format(fault="", preparation=closed)) == b""
