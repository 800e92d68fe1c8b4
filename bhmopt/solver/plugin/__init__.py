"""The solver as Pyomo sees it: both of its interfaces, the `ipopt` alias and suffixes."""
