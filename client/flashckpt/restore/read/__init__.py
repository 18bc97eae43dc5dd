"""The bytes, from a part into their targets.

reading   sorts the reads, and runs them on threads
batches   joins those of adjacent whole pieces
staging   takes through a buffer what cannot land in place
"""
