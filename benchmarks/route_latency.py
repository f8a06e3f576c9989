"""The same as `manylora bench probe router`."""

import sys

from manylora.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", "probe", "router", *sys.argv[1:]]))
