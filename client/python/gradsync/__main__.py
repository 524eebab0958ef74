"""Makes `python -m gradsync` the same as the `gradsync` command."""

import sys

from gradsync._cli import main

sys.exit(main())
