"""Install SOURCE (a wheel, or a git URL) outside the checkout; run the demo and its dashboard.

The dependencies are borrowed from the environment that runs this, to spare a download of torch.
"""

import json
import re
import site
import subprocess
import sys
import tempfile
import urllib.request
import venv
from pathlib import Path

with tempfile.TemporaryDirectory() as name:
    home = Path(name)
    venv.create(home)
    python = home / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", sys.argv[1]], check=True)
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    where = [python, "-c", "import ftrt.compat; print(ftrt.compat.__file__)"]
    assert subprocess.check_output(where, cwd=home, text=True).startswith(str(packages))
    assert (packages / "ftrt" / "py.typed").exists()

    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    command = [home / "bin" / "ftrt", "demo"]
    served = False
    with subprocess.Popen(
        command, cwd=home, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as demo:
        for line in demo.stdout:
            print(line, end="")
            if not served and (found := re.search(r"http://127\.0\.0\.1:\d+", line)):
                page = fetch(found[0], timeout=30).read().decode()
                assets = re.findall(r'(?:src|href)="/?([\w./-]+\.(?:js|css))"', page)
                assert assets and all(fetch(f"{found[0]}/{a}", timeout=30).read() for a in assets)
                served = "replicas" in json.load(fetch(f"{found[0]}/status.json", timeout=30))
    assert served, "the demo served no dashboard"
    sys.exit(demo.returncode)
