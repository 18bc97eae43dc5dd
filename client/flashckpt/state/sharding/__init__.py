"""Works out which boxes of a tensor this rank holds. Nothing here communicates.

boxes, intervals   the arithmetic
shard_spec         the answer, in the same terms for every kind of parallelism
dtensors           finds it for a DTensor
fsdp1              finds it for the parameters that went into a flat parameter
"""
