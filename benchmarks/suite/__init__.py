"""The parts of compare.py and gpu.py."""
