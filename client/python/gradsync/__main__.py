import sys

from gradsync._cli import main

sys.exit(main())
