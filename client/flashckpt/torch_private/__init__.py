"""Every private name of torch that this package uses, with one module for each part of torch.

The rest of the code calls these, so a change inside torch is mended in one place. A name that is missing
raises ImportError with the versions that work. Names of the parts that `import torch` loads are checked when
their module here is imported, and the others when a state first holds such an object.

checks        the error, and classes that are looked up only once the script has imported them
tensors       version counters, views and the fused copy
tensor_guards dynamo's guard, which compares many tensors' properties at once
modules       a module's own tables and hooks, and the wrappers that rename its keys
module_tables all that `state_dict` would read of a module tree, for a fingerprint
optimizers    an optimizer's hooks
distributed   process groups, DTensor and ShardedTensor
fsdp1         flat parameters and their handles
loaders       DataLoader, and torchdata's StatefulDataLoader
omegaconf, deepspeed, megatron   those of other libraries whose objects a state may hold

torchelastic's private names are in `launcher/elastic.py`, because only the launcher imports torchelastic.
"""
