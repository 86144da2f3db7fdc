"""Levenberg–Marquardt: residuals, their Jacobian, the damped linear problem, and the iterations."""
