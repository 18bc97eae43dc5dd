"""A run as one rank takes part in it. Saves and restores both stand on this.

link         the connection to this node's agent
group        the ranks, and how they agree
membership   joining: the folder's identity, the attempt, the lease
pairing      with replicas, whose agent holds whose saves
catalog      the saves that the run has; `foreign` tells other tools' by their names
folders      the folders that saves name for themselves
"""
