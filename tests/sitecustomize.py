"""Python runs this in every process that a test starts. The collector takes a fifth of the time of importing torch."""

import gc

gc.set_threshold(50_000)
