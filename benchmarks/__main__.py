"""Runs the CPU benchmarks, or those named on the command line, on 2 threads."""

import importlib
import sys

import torch

NAMES = [
    "update",
    "step",
    "checks",
    "watch",
    "pipeline",
    "quasi_newton_speed",
    "quasi_newton_evaluations",
    "log_report",
    "eight_bits",
    "language_model",
    "rollback",
    "saving",
    "compiled",
    "least_squares",
    "pinn_accuracy",
    "splitting",
    "replicas",
    "many_ranks",
    "nodes",
    "minima",
    "derivatives",
    "pinn_wide",
    "soap",
    "potential_accuracy",
]

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"No benchmark is called {unknown.pop()!r}. Choose from: {', '.join(NAMES)}.")
for name in sys.argv[1:] or NAMES:
    torch.set_num_threads(2)
    torch.manual_seed(0)
    importlib.import_module(f"benchmarks.{name}").main()
