"""Prints what a script can see of how it was started. The first start fails once it is told to."""

import atexit
import json
import os
import sys
import time

RESTARTED = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
main = sys.modules["__main__"]
seen = {
    "warm": "marker" in sys.modules,
    "accelerator": "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized(),
    "argv": sys.argv,
    "orig_argv": sys.orig_argv,
    "path": sys.path[0],
    "file": __file__,
    "name": __name__,
    "spec": __spec__ and __spec__.name,
    "globals": sorted(globals()),
    "nice": os.nice(0),
    "leads_group": os.getpgrp() == os.getpid(),
    "env": dict(os.environ),
}
print("seen", json.dumps(seen))
atexit.register(lambda: print("main lasts:", sys.modules["__main__"] is main))
atexit.register(lambda: print("crashed with", repr(getattr(sys, "last_value", None)), file=sys.stderr))
while not RESTARTED and not os.path.exists("fail"):
    time.sleep(0.02)
if RESTARTED and "--code" in sys.argv:
    sys.exit(17)
raise KeyError("boom")
