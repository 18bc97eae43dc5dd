"""Copies a state's tensors into a slot.

mappings        maps the agent's slots into the trainer
page_locking    registers a slot with CUDA
preallocation   readies the slots before the first save needs them
slot_copy       copies one layout into one slot, using the next two
host_copy       copies tensors that are on the CPU
device_copy     copies tensors that are on an accelerator
overlap         decides what a save leaves until after the call, using the rest:
deferral        finds the tensors that may wait, and detects changes to them
async_copy      copies them beside the training
copy_thread     is the thread that does so
step_hook       holds the optimizers back meanwhile
"""
