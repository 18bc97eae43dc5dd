"""Encodes and parses the bytes of a slot and of a step folder, as docs/format.md describes them."""
