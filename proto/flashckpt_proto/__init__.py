"""What trainer and agent agree on: messages, formats, storage and errors. No torch."""
