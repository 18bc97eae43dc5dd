"""Holds one rank's part in a run. Saves and restores both stand on this.

run_session     joins the run: the folder's id, the attempt and the lease
agent_client    calls this node's agent, with one method for each RPC
agent_starter   starts an agent when none is running
group           lets the ranks agree on something, without a collective
peer_setup      with replicas, tells each agent which others keep its saves
restorable      merges the saves in memory with those of the catalog; `foreign` names other tools' formats
"""
