"""Starts the launcher from the copied runtime's directory, without modifying PYTHONPATH."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.hexversion < 0x030A0000:
        sys.exit(
            "rackline: the runtime needs Python 3.10 or later, and this image has "
            + sys.version.split()[0]
            + "; use a newer image, or remove `command` to run without the runtime"
        )
    # Python puts the script directory first on sys.path, unless -P or PYTHONSAFEPATH is set.
    boot_directory = Path(os.path.realpath(__file__)).parent
    sys.path[:] = [str(boot_directory.parents[2])] + [
        entry for entry in sys.path if entry != str(boot_directory)
    ]

    from rackline.worker.launcher import main

    sys.exit(main())
