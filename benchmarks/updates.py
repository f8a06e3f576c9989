"""The same as `manylora bench probe updates`."""

import sys

from manylora.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", "probe", "updates", *sys.argv[1:]]))
