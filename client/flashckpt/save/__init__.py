"""Copies a state into a slot. `saver` takes each save through these stages:

planner       tells the state as pieces, and gives each its place
reservation   gets the slot
staging       copies the pieces into it, in the call or beside the training
completion    follows the sealed save until it is complete, replicated or committed
"""
