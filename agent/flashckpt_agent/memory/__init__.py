"""This package keeps the slots in shared memory, and carries out what the ledger decides about them.

- `slots.py`: one run's slots, with their headers.
- `checksums.py`: finishes a sealed slot's index.
- `scanner.py` and `finite_scan.py`: look for NaNs and infinities in a sealed slot.
- `reservations.py`: gets a trainer its slot, by reusing one, allocating one or waiting.
- `tickets.py`: lets a trainer take its next slot without a call.
- `segments.py` and `budget.py`: the files behind the slots, and the limits on their size.
"""
