import os

# `python3 scripts/start.py test-cluster` sets this, in a network namespace where it is safe to start Ray.
collect_ignore = [] if os.environ.get("LMPPL_TEST_CLUSTER") else ["test_cluster.py"]
