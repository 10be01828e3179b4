"""What the tests of both wheels use."""

import shutil
import subprocess

from tools.processes import ROOT


def run(*command, timeout=300, **arguments):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, check=False, **arguments
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def commit_working_tree(folder, *paths):
    """Makes `folder` a git repository with the working tree's files, or those below `paths`."""
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *paths]
    for name in run(*listing, cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *command, cwd=folder)
    return folder
