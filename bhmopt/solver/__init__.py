"""Any Pyomo model, solved by Ipopt in process."""

__all__: list[str] = []
