"""From Pyomo's expressions and from formulas to CasADi's functions, with their derivatives."""
