"""Reading a Pyomo.DAE model or a dynamic IDAES flowsheet into a `System`."""
