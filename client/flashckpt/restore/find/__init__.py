"""Where a save's bytes are.

choice     which save to try next
held       the saves in memory, kept still; `peers` reads those of other nodes
parts      one rank's index and data, wherever they lie
holdings   what the parts have at one path
saved      whose version this rank gets, and the pieces that cover each box of it
"""
