"""Takes saves from their slots to the storage.

`persister` is the thread that does it, and `commit` has its steps. `retention` decides which old saves go,
and `pruning` removes them. `metadata`, `items` and `pickle_templates` write the file that stock DCP reads.
`frozen_files` stores frozen weights once. `assembler` makes Hugging Face's files, through `stored_tensors`.
"""
