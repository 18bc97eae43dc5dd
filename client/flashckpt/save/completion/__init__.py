"""From the seal to the outcome.

tracker       asks the agent how each save stands
tally         the nodes' verdict on whether it is complete
replication   their verdict on whether it is replicated
handle        tells the script
"""
