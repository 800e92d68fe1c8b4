"""Risk measures as integrals over a predictor's Gaussians, and the scenarios that stand for them."""
