"""What every learned model is: the protocol, its wrappers, predictions and the fit report."""
