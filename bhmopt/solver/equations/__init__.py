"""Square systems of equations, solved at many points at once."""
