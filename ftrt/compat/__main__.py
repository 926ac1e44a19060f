"""python -m ftrt.compat SCRIPT [ARGS]: run a script with torchft resolved to ftrt."""

import os
import runpy
import sys

from ftrt.compat import SHIM, install


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit("usage: python -m ftrt.compat SCRIPT [ARGS]")
    sys.argv = sys.argv[1:]
    script = sys.argv[0]
    if not os.path.exists(script):
        sys.exit(f"ftrt.compat: there is no script {script!r}")
    sys.path[0] = os.path.dirname(os.path.realpath(script))  # as `python SCRIPT` has it
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SHIM, os.environ.get("PYTHONPATH")]))
    install()
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
