"""The peer port's protocol, which agents and restoring trainers both speak."""
