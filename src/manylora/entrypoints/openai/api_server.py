"""`python -m manylora.entrypoints.openai.api_server`: vLLM's older spelling of `manylora serve`."""

import sys

from manylora.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
