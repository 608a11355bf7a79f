"""Bounds on what a file may declare, far above real models. `docs/limits.md` lists them."""

HEADER_BYTES = 100_000_000  # a safetensors header, a zip directory or a JSON sidecar
PICKLE_BYTES = 256 << 20  # without tensor data
PICKLE_OBJECTS = 10_000_000
METADATA_BYTES = 8 << 30  # of a distributed checkpoint
CHUNKS = 50_000_000
NESTING = 100
TENSORS = 1_000_000
DIMENSIONS = 32
TENSOR_BYTES = 1 << 40
OUTPUTS = 256
THREADS = 1024
STEP = 10**15  # float64 still counts in ones here
