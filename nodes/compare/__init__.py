"""The Compare Speed-ups nodes. They are built on the Benchmark node's parts."""
