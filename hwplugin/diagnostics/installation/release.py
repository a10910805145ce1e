"""Which hwplugin this is: its version, and its commit where that is known."""

import json
import subprocess
from importlib import metadata
from pathlib import Path

from hwplugin.detect import installed_version

DISTRIBUTION = "hwplugin"
# The folder that holds the package: a checkout, or else site-packages.
PACKAGE_PARENT = Path(__file__).resolve().parents[3]
COMMIT_DIGITS = 12
GIT_SECONDS = 10


def describe_release() -> str:
    version = installed_version(DISTRIBUTION) or "of unknown version"
    commit = _commit_of_checkout() or _commit_of_git_url()
    return f"{DISTRIBUTION} {version}" + (f" (commit {commit})" if commit else "")


def _commit_of_checkout() -> str:
    # git searches upwards, and would find whichever project holds the virtual environment.
    if not (PACKAGE_PARENT / ".git").exists():
        return ""
    commit = _git("rev-parse", "HEAD")[:COMMIT_DIGITS]
    if commit and _git("status", "--porcelain", "--untracked-files=no"):
        return f"{commit}, with local changes"
    return commit


def _commit_of_git_url() -> str:
    """Installers record it in direct_url.json, beside a URL that may hold a password."""
    try:
        origin = json.loads(metadata.distribution(DISTRIBUTION).read_text("direct_url.json") or "")
        return origin["vcs_info"]["commit_id"][:COMMIT_DIGITS]
    except (metadata.PackageNotFoundError, ValueError, LookupError, TypeError):
        return ""


def _git(*arguments: str) -> str:
    """Empty where git is missing or fails."""
    command = ["git", "--no-optional-locks", "-C", str(PACKAGE_PARENT), *arguments]
    try:
        return subprocess.check_output(
            command, stderr=subprocess.DEVNULL, text=True, errors="replace", timeout=GIT_SECONDS
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return ""
