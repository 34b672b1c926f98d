"""`pytest-gpumem fit`: what a model needs on simulated cards, with no test written."""
