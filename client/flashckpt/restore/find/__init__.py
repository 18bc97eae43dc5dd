"""Where a save's bytes are.

held    the saves in memory, kept still; `peers` reads those of other nodes
parts   one rank's index and data, wherever they lie
saved   the parts as one tree, and the pieces that cover each box of it
"""
