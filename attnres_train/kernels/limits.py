"""The sizes that the kernels take. A configuration is checked against them before torch is imported."""

FP8_ALIGNMENT = 16  # of every side of an FP8 product
GROUPED_ROW_ALIGNMENT = 8  # grouped GEMMs need rows of whole 16-byte words, in bf16 too
MOST_GROUPS = 1023  # in one of torch's grouped GEMMs on a GPU
MOST_POSITIONS = 2**22  # of one sequence
SAFE_LOG_DECAY = -5  # in one position. fla-core's `safe_gate` kernel needs 16 of them to stay within float32's range
