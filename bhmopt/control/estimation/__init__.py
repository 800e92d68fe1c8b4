"""What the controller learns from each measurement."""
