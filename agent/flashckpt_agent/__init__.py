"""The agent is the daemon that owns a node's slots and moves their bytes. It knows nothing of torch.

`service` answers the RPCs, `node` holds the runs, and `run` joins the parts of one: `ledger/` decides,
`memory/` keeps the slots, `disk/` writes and prunes, and `peers/` replicates.
"""
