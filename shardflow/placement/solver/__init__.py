"""The search for the placement with the least bytes over bandwidth, which is a quadratic assignment problem."""
