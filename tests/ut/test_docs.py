"""What the manual shows, against what the product does."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.environment import REPOSITORY, child_environment

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def run(script, folder):
    (folder / "examples").symlink_to(REPOSITORY / "examples")
    environment = child_environment()
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    result = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_readme_shows_real_output(tmp_path):
    command, shown = re.search(
        r"```console\n\$ (.*?)\n(.*?)```", PAGES[0].read_text(), re.S
    ).groups()
    assert run(command, tmp_path).startswith(shown)


def test_the_deployment_recipes_work(tmp_path):
    page = (REPOSITORY / "docs/deployment.md").read_text()
    saved = re.findall(
        r"Saved (\S+)", run(re.search(r"```bash\n(plan=.*?)```", page, re.S)[1], tmp_path)
    )
    assert saved == ["TP8+PP2", "TP16+EP", "TP1+DP16+EP", "TP8+DCP8"]
    assert "#SBATCH --nodes=4" in (tmp_path / "serve.sh").read_text()


def test_the_walkthrough_works_as_far_as_it_needs_no_accelerator(tmp_path):
    page = (REPOSITORY / "docs/walkthrough.md").read_text()
    printed = run("".join(re.findall(r"```bash\n(.*?)```", page, re.S)), tmp_path)
    assert printed.startswith("TP8 on 8 x h200 works.")
    assert re.search("vllm serve .* --nnodes 2 --node-rank 0 .* --served-model-name chat", printed)


def test_the_sizing_recipes_work(tmp_path):
    page = (REPOSITORY / "docs/sizing.md").read_text()
    printed = run("".join(re.findall(r"```bash\n(.*?)```", page, re.S)), tmp_path)
    assert "h200 to plan.json" in printed
    assert "up to 64 request(s) at a time" in printed
    assert (tmp_path / "cost.png").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        headings = (re.sub(r"[^\w -]", "", one) for one in re.findall(r"(?m)^#+ (.*)", text))
        assert anchor in ["", *(one.lower().replace(" ", "-") for one in headings)], path
