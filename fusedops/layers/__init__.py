"""The small layers that xFormers' users import beside attention. Their public names are in `fusedops` itself."""
