"""Scenario-tree model predictive control, closed-loop simulation and safety studies."""
