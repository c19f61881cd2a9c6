"""Which GPU each rank should take: traffic, the cluster, the search, and the files that start the job."""
