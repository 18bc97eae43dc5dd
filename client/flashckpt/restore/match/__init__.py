"""What to read, and what to do afterwards.

spelling         the keys of a save that did not come from a live state
plan             the walk over both trees
targets          tensors
refilling        plain values
optimizer_plan   optimizers, with `parameter_state` for each parameter
"""
