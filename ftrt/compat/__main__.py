"""python -m ftrt.compat [-m] SCRIPT [ARGS]: run a script with torchft resolved to ftrt."""

import os
import runpy
import sys

from ftrt.compat import SHIM, install


def main() -> None:
    is_module = sys.argv[1:2] == ["-m"]
    sys.argv = sys.argv[1 + is_module :]
    if not sys.argv:
        sys.exit("usage: python -m ftrt.compat (SCRIPT | -m MODULE) [ARGS]")
    script = sys.argv[0]
    if not is_module:
        if not os.path.exists(script):
            sys.exit(f"ftrt.compat: there is no script {script!r}")
        # As `python SCRIPT` has it. A warm restart has the shim before that entry already.
        sys.path[sys.path[0] == SHIM] = os.path.dirname(os.path.realpath(script))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SHIM, os.environ.get("PYTHONPATH")]))
    install()
    if is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
