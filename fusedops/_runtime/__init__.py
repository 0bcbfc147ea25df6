"""What every operator family shares: device facts, settings, backend choice, compiling and launching."""
