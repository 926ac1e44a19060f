import sys

from ftrt.launch.cli import main

sys.exit(main())
