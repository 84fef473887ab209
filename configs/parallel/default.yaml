# Data parallelism takes the ranks that these leave.
tp: 1 # tensor parallelism, with sequence parallelism
cp: 1 # context parallelism
pp: 1 # pipeline ranks
vpp: 1 # stages on each pipeline rank; the block cache saves nothing with one
ep: 1 # expert parallelism, over the ranks of one stage
