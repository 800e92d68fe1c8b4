"""Several uncertain units as one predictor: in series, in a recycle, or added up."""
