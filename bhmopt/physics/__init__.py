"""Physics models: a traced function, or the equations of a square Pyomo model."""
