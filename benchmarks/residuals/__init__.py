"""Our own comparison of PreNorm, Block and Full AttnRes."""
