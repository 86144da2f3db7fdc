"""The quasi-Newton solvers, LBFGS and SSBroyden: their models of the curvature, line search and iterations."""
