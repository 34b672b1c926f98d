"""`gpumem.search`: look for the arguments at which a function breaks its limits."""
