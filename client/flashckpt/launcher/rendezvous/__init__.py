"""Decides which nodes are a job's members, under c10d and under `--rdzv-dir`.

torchelastic's own rendezvous sleeps for whole seconds, and takes a killed node for alive until its
keep-alives have run out. This one has the same settings.

roster    who the members are and who waits, as one value in a store
handler   a node's part in that, as a torchelastic back end
presence  notices a lost node: at once if its connections close, and otherwise by its silence
folder    elects, through a shared folder, the launcher that hosts the store
"""
