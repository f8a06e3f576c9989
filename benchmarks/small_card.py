"""The same as `manylora bench probe small-card`."""

import sys

from manylora.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", "probe", "small-card", *sys.argv[1:]]))
