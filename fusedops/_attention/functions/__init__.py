"""A user's score and mask functions: traced to a small program, which each backend compiles or evaluates."""
