"""What users install works away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import clean_environment

ROOT = Path(__file__).parent.parent


def run(*command, cwd):
    environment = clean_environment() | {"PIP_NO_COMPILE": "1"}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    result = subprocess.run(command, cwd=cwd, env=environment, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_demo(tmp_path, source):
    copy, programs = tmp_path / "copy", tmp_path / "venv" / "bin"
    shutil.copytree(ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests"))
    run(sys.executable, "-m", "venv", programs.parent, cwd=tmp_path)
    if source == "wheel":
        run(programs / "pip", "wheel", "--no-deps", copy, cwd=tmp_path)
        [package] = tmp_path.glob("perdure-*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
            run("git", *arguments, cwd=copy)
        package = f"git+{copy.as_uri()}"
    run(programs / "pip", "install", "-c", ROOT / "constraints.txt", package, cwd=tmp_path)
    shutil.rmtree(copy)

    demo = run(programs / "perdure", "demo", cwd=tmp_path)
    assert "not an AI" in demo.stderr and "kill -9" in demo.stderr and "Lost the service" in demo.stderr
    assert "Total: 2450" in demo.stdout and "no step was repeated" in demo.stdout
