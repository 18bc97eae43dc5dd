"""From the tensors into a slot.

mappings    the trainer's view of its slots; `pinning` and `warming` make them ready
passes      the copy on the host's threads
transfers   the copy from an accelerator
deferring   what may be copied after the call; `overlap` does that
"""
