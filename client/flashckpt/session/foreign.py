"""Names the formats of other tools' checkpoints. A restore has one reader for each."""

DCP = "dcp"
TORCH = "torch"
SAFETENSORS = "safetensors"
BYTECHECKPOINT = "bytecheckpoint"
