"""python -m tests.stand_in COMMAND...: run a command, and its children, on stand-in GPUs."""

import os
import sys

from tests import stand_in

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    try:
        os.execvpe(sys.argv[1], sys.argv[1:], stand_in.environment())
    except stand_in.Unavailable as reason:
        sys.exit(f"Cannot run {sys.argv[1]}: {reason}.")
