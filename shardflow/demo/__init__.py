"""`shardflow demo`: a first run that needs nothing but the package."""
