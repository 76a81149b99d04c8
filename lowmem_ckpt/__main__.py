"""`python -m lowmem_ckpt` is `lowmem-ckpt`."""

import sys

from lowmem_ckpt.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
