import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.slow
def test_a_users_program_passes_strict_mypy():
    command = [sys.executable, "-m", "mypy", "--strict", str(HERE / "program.py")]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
