"""This package holds every private name of the training frameworks that flashckpt uses.

Each framework has one module, so a change inside a framework is mended in one place. The module lists the
names that it needs in `NAMES`, and checks them when it is imported. One that is missing raises ImportError
with the versions that work. A name counts as private if the framework does not document it, whether or not it
starts with an underscore.

The private names of torch and torchdata are in `flashckpt.torch_private`.
"""
