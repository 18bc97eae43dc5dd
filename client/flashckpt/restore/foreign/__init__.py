"""Reads checkpoints that other tools wrote.

A format is a function in `formats.READERS` that lists a checkpoint as a tree of `contents`. That tree is then
indexed like a save of ours, so the one reader matches, reshards and copies it.

`archive` reads `torch.save` files itself only for what `torch.load(weights_only=True, mmap=True)` cannot do:

- It reads a range of a file, as DCP's chunks are, and an object in a store. `mmap` needs a whole local file.
- It checks the zip's CRCs, where `torch.load` returns damaged tensors in silence.
- It reads NumPy arrays, namespaces, paths and dates, which `weights_only` refuses and most scripts save.

Any other file goes to `torch.load`.
"""
