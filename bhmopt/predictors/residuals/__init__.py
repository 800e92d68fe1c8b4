"""What a learned model adds to its glass box: discrepancy, differences between runs, drift and noise."""
