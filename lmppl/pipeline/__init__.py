"""Plan the evaluations of a job, and run them shard by shard."""
