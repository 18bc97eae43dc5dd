"""`flashckpt export`: one save, from any world size, as files for other tools.

destination   what OUT means, and how it appears whole
selection     what --key chooses, as the reader sees it
adapter       what of a PEFT run goes into an adapter folder
safetensors   the file and the Hugging Face folder
exporter      reads, casts and writes
"""
