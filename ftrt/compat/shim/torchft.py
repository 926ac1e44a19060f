"""Found as `torchft` by child processes. It replaces itself with the real aliases."""

import importlib
import sys

from ftrt import compat

del sys.modules[__name__]
compat.install()
importlib.import_module(__name__)
