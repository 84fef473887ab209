# Full AttnRes: every earlier output is a source.
name: full
