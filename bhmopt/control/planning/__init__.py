"""One plan from one state: the scenario tree as a Pyomo block, and its solution."""
