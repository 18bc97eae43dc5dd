"""The ledger: all that an agent knows of one run's slots and saves, and every rule that applies to them.

It does no I/O, reads no clock and takes no lock, so that a model test can drive it through any order of
events. Other code reads its fields and records, and changes them only by calling a method of `Ledger`.

- `records.py`: what is known of one slot and of one save.
- `state.py`: the ledger's fields, and the questions that can be asked of them.
- `slot_choice.py`: which slot a save gets (`choose_slot`), and when one is reused, added or discarded.
- `lost_copies.py`: which copies a node fetches from its peers after some were lost.
- `transitions.py`: every change of state.

The rules:
1. A sealed slot is reused only if its save has failed or a newer save is complete on all ranks.
2. Nor is it reused while a reader or the disk needs it.
3. A complete save never fails, and a failed one never completes.
4. Once an attempt has reserved a slot, or is known to have saved elsewhere, no older one reserves or seals.
5. A rank has two slots, and a third only while a reader, the disk or an earlier attempt holds one back.
   It gets a fourth if a job that it has ousted left three saves, of which any may be the newest complete.
   So that none leaves four, a rank runs at most two saves ahead of the newest complete one.
6. A rank has a ticket, which lets it take a slot without a call, only for the slot that a reservation would
   get. A ticket erases nothing until it is claimed, and it is revoked before anyone reads that slot.

With replicas, a complete save gets a second verdict, the same on all nodes: replicated, or given up.
7. Neither the slots nor the replicas of a save are reused before that verdict.
8. Those of a replicated save are kept until a newer save is replicated.
9. While replication is failing, no save waits for it. A rank gets a fourth slot; then it votes to give up its
   newest waiting save; and if memory is too short to go on otherwise, it breaks rule 8.
10. A node fetches the lost copies of the save that the job would fall back to, and keeps them as rule 8 says.
    That ousts nobody, and takes no slot that another save needs.

A save whose seals ask for a review gets one more verdict, the same on all nodes: its health, and whether it
goes to disk.
11. Neither its slots nor those of the complete save before it are reused before that verdict. The next save
    waits for it, and gets no third slot.
12. If its health is worse than that of the complete save before it, that one goes to disk, unless it has
    abandoned or replaced that one. A save that a lost node has torn does not count as the one before. The
    replicas of an earlier attempt's save stay for that verdict too, and until they have been written.
"""

from flashckpt_agent.ledger import lost_copies, slot_choice
from flashckpt_agent.ledger.records import Disk, Peers, Save, Slot
from flashckpt_agent.ledger.slot_choice import SLOTS
from flashckpt_agent.ledger.transitions import OUSTED, Ledger

__all__ = ["OUSTED", "SLOTS", "Disk", "Ledger", "Peers", "Save", "Slot", "lost_copies", "slot_choice"]
