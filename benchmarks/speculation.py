"""The same as `manylora bench probe speculation`."""

import sys

from manylora.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", "probe", "speculation", *sys.argv[1:]]))
