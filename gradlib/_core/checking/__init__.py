"""The parts of `check_gradients`: a function made flat, its slopes measured, and the two Jacobians compared."""
