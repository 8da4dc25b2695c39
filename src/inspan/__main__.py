"""`python -m inspan`."""

import sys

from inspan.cli.main import main

sys.exit(main())
