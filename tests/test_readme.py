"""The README's snippets, as typed, and the manual's links."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text()
COMMANDS = [
    shlex.split(line, comments=True)
    for block in re.findall(r"```sh\n(.*?)```", README, re.DOTALL)
    for line in block.splitlines()
]
OUTPUTS = {
    "train.py": ["128 steps, weights add up to 16.00"] * 3,
    "examples/train_torchft_api.py": ["step 20 weights"] * 2,
}


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_command(command, tmp_path):
    def run(command, cwd):
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    if command[0] == "make":  # this is `make test`, and the demo has a test of its own
        recipe = run([*command, "--dry-run"], ROOT)
        assert {"demo": "ftrt demo", "test": "pytest"}[command[1]] in recipe
    elif command[0] == "pip":  # `make wheel` installs for real; a test must need no network
        assert command[1] == "install" and (ROOT / command[2] / "pyproject.toml").exists()
    else:
        (script,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
        (tmp_path / "train.py").write_text(script)
        (tmp_path / "examples").symlink_to(ROOT / "examples")
        expected = OUTPUTS[command[-1]]
        assert re.findall(re.escape(expected[0]), run(command, tmp_path)) == expected


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
