"""This package makes training frameworks write flash checkpoints. Each part imports only its own framework.

Users import the first module of each row:

accelerate      accelerate_loaders (the position of a prepared loader), open_runs
transformers    trainer_loop (when to save and how to resume), trainer_saves (the folders)
lightning       lightning_loops (when to save and how to resume), lightning_state (what a save holds)

megatron
torchtitan      torchtitan_weights (the fused weights as boxes)

They share these:

epoch_position  how far an epoch has come, and how a loader gets back there
loaders         what kind a loader is, its persistent workers, and skipping its batches
loader_rng      the random generators that decide a loader's order
save_folders    making a save's folder, and restoring from one that a script names
state_keys      the keys of several models or optimizers
user_errors     checks of the user's options, and warnings
private/        the frameworks' private names
"""
