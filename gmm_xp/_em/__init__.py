"""EM for a batch of models. `step.py` has one iteration, and `solver.py` the loop around it."""
