"""The same as `manylora bench probe frontend`."""

import sys

from manylora.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", "probe", "frontend", *sys.argv[1:]]))
