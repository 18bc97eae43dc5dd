"""Keeps replicas in other nodes' memory. Only a run that asks for them makes the agent import this."""
