"""The same as `manylora bench probe stream-gaps`."""

import sys

from manylora.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", "probe", "stream-gaps", *sys.argv[1:]]))
