"""The `ftgen` command, which a release's wheel has inside the package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).parent / "bin/ftgen"
    if not program.exists():
        sys.exit("error: this wheel has only the library; `scripts/dist` in ftgen's source builds one with the command")
    # Python ignores these, and an ignored signal would stay so in the command and in what it runs.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, ["ftgen", *sys.argv[1:]])


if __name__ == "__main__":
    main()
