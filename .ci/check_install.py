"""Install each SOURCE (a wheel, or a git URL) outside the checkout, and run the README's example.

The dependencies are borrowed from the environment that runs this, to spare a download of torch.
"""

import json
import os
import re
import site
import subprocess
import sys
import tempfile
import urllib.request
import venv
from pathlib import Path

README = (Path(__file__).parents[1] / "README.md").read_text()
SCRIPT = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
COMMAND = re.search(r"^ftrt run .*", README, re.MULTILINE)[0]
RESULT = "128 steps, weights add up to 16.00"
os.environ.pop("PYTHONPATH", None)  # it could lead back to the checkout


def install(source, home):
    venv.create(home)
    python = home / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", source], check=True)
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    where = [python, "-c", "import ftrt.compat; print(ftrt.compat.__file__)"]
    assert subprocess.check_output(where, cwd=home, text=True).startswith(str(packages))
    assert (packages / "ftrt" / "py.typed").exists()


def serves_dashboard(url):
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    page = fetch(url, timeout=30).read().decode()
    assets = re.findall(r'(?:src|href)="/?([\w./-]+\.(?:js|css))"', page)
    assert assets and all(fetch(f"{url}/{asset}", timeout=30).read() for asset in assets)
    return "replicas" in json.load(fetch(f"{url}/status.json", timeout=30))


def run_example(home):
    (home / "train.py").write_text(SCRIPT)
    program, *words = COMMAND.split()
    command = ["timeout", "300", home / "bin" / program, *words]
    served, results = False, 0
    with subprocess.Popen(
        command, cwd=home, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        for line in job.stdout:
            print(line, end="")
            results += RESULT in line
            if found := re.search(r"dashboard at (http://127\.0\.0\.1:\d+)", line):
                served = serves_dashboard(found[1])
    assert served, "the job served no dashboard"
    assert (job.returncode, results) == (0, 3), "the README's example failed"


for source in sys.argv[1:]:
    print(f"== {source}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        install(source, Path(name))
        run_example(Path(name))
