"""The worker of `--run-path`: runs a script with runpy, and records its exception for the launcher."""

import sys

from torch.distributed.elastic.multiprocessing.errors import record
from torch.distributed.run import run_script_path

if __name__ == "__main__":
    record(run_script_path)(*sys.argv[1:])
