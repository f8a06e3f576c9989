"""The same as `manylora bench probe noisy-neighbour`."""

import sys

from manylora.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", "probe", "noisy-neighbour", *sys.argv[1:]]))
