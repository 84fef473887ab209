# The query is a projection of the newest source.
name: full
query: input
