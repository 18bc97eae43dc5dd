"""From a live state to the place of each of its bytes. No tensor is copied here.

snapshot   the tree, its tensors and its plain values, at the call
sharing    which rank takes which part of what is replicated
layout     each piece's position, kept from save to save
records    the plain values as bytes
outline    all of these for one save, with its seal and its index
"""
