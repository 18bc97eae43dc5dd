"""Reads a save's bytes into their targets, and verifies them on the way.

reading   sorts the reads, and runs them on threads
batches   joins those of adjacent whole pieces
buffered  takes through a buffer what cannot land in place
"""
