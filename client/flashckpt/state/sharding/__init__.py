"""Which boxes of a tensor this rank holds. Nothing here communicates.

boxes, intervals   the arithmetic
cuts               the answer, in terms that no kind of parallelism owns
shards             asks a ShardedTensor, or `dtensors`
fsdp1              flat parameters, as the parameters that went into them
"""
