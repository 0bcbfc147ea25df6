"""Steps that fit a call to a kernel."""
