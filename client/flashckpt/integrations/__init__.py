"""Flash checkpoints inside training frameworks. Each module imports only its own framework."""
