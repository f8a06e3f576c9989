import sys

from manylora.cli import main

sys.exit(main())
