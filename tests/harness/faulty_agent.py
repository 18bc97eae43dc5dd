"""The real agent, over a disk that a test can hold or break through files in DISK_FAULTS."""

import os
import time
from pathlib import Path

from flashckpt_agent.__main__ import main
from flashckpt_proto.storage.local import LocalFolder

faults = Path(os.environ["DISK_FAULTS"])
write = LocalFolder.write


def faulty_write(folder, name, data):
    if (faults / "hold").exists() or (faults / "fail").exists():
        write(folder, name, data[: len(data) // 2])
    if (faults / "hold").exists():
        (faults / "held").touch()
    while (faults / "hold").exists():
        time.sleep(0.005)
    if (faults / "fail").exists():
        code = int((faults / "fail").read_text())
        raise OSError(code, os.strerror(code))
    write(folder, name, data)


LocalFolder.write = faulty_write
main()
