"""From Pyomo's expressions to a program of vector operations, and on to CasADi's symbols."""
