"""The indexing backends: `portable` has the four computations, and `fused` a planner for each."""
