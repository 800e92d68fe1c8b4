"""Dynamic models on CasADi's symbols: their functions with exact slopes, and what is built from those."""
