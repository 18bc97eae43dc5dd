"""Installs the hook that AGENT_HOOK names into every agent, whoever starts it."""

import importlib
import json
import os
import signal
import sys
from pathlib import Path

if "flashckpt_agent" in sys.orig_argv:
    signal.pthread_sigmask(
        signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT}
    )  # a hook's imports start threads
    hook, *arguments = json.loads(os.environ["AGENT_HOOK"])
    sys.path.append(str(Path(__file__).parents[1]))
    getattr(importlib.import_module("hooks"), hook)(*arguments)
