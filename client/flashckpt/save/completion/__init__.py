"""Follows each save from its seal to its outcome.

tracker       asks the agent how each pending save stands
vote          lets the nodes reach one verdict on a save, through the c10d store
replication   uses a second vote to decide whether a save has reached its peers
handle        `SaveHandle`, the future that the script gets
outcomes      resolves the handles, and reports each failure once
callbacks     calls the handles' callbacks in the order of the saves
"""
