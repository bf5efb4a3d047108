"""Store results, shard files and the journal of unfinished work in an output directory."""
