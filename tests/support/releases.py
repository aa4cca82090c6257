"""The real code of earlier releases, from this clone's history."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.recipes import ROOT, run

RELEASES = {
    "b5d6982": "b5d69826d44710d83c9bd689fde7f47998b07cda",
    "b0ffbce": "b0ffbce6799963d61a51fe5579070e8e0a2a999e",
}


def source_of(release, folder):
    """On PYTHONPATH it hides today's code, until the folder is deleted."""
    git, commit = ["git", "-C", ROOT], RELEASES[release]
    if not shutil.which("git") or subprocess.run([*git, "cat-file", "-e", commit], capture_output=True).returncode:
        pytest.skip(f"commit {commit} is not in this clone's history")
    run(*git, "archive", f"--output={folder / 'release.zip'}", commit, "callbacks")
    shutil.unpack_archive(folder / "release.zip", folder / "release")
    return folder / "release" / "callbacks"


def start_command(source, *arguments):
    """Start an `onsave` command of that release."""
    argv = [sys.executable, "-m", "onsave", *map(str, arguments)]
    return subprocess.Popen(argv, env=os.environ | {"PYTHONPATH": str(source)})


def snapshot(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}
