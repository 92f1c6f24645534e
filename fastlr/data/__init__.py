"""Data sets: parts in memory, on disk or on a cluster, and the passes that prepare them."""
