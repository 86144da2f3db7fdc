"""The public names. Importing them loads torch, so the package does that on first use."""

import surestep.compat as compat
from surestep.calculus.derivatives import derivatives
from surestep.engine.divergence import DivergenceError
from surestep.engine.report import StepReport
from surestep.engine.scales import AdaptiveScale, DynamicScale, FixedScale
from surestep.gradients.clip import clip_grad_norm_
from surestep.gradients.guard import NonFiniteGradGuard, raise_nonfinite_gradient_norm
from surestep.guard.guard import Guard
from surestep.loss.stated import Loss, Whole
from surestep.optim.adamw import AdamW
from surestep.optim.adan import Adan
from surestep.optim.muon import Muon
from surestep.optim.solvers import LBFGS, LevenbergMarquardt, PerRow, SSBroyden
from surestep.run.run import Run
from surestep.runtime.devices import set_accelerator, set_gpu_device
from surestep.runtime.findings import TrainingWarning
from surestep.runtime.precision import full_precision
from surestep.steps.pipeline.split import split_model, split_sequential
from surestep.steps.pipeline.step import PipelineStep
from surestep.steps.pipeline.weights import load_weights
from surestep.steps.train_step import TrainStep

__all__ = [
    "LBFGS",
    "AdamW",
    "Adan",
    "AdaptiveScale",
    "DivergenceError",
    "DynamicScale",
    "FixedScale",
    "Guard",
    "LevenbergMarquardt",
    "Loss",
    "Muon",
    "NonFiniteGradGuard",
    "PerRow",
    "PipelineStep",
    "Run",
    "SSBroyden",
    "StepReport",
    "TrainStep",
    "TrainingWarning",
    "Whole",
    "clip_grad_norm_",
    "compat",
    "derivatives",
    "full_precision",
    "load_weights",
    "raise_nonfinite_gradient_norm",
    "set_accelerator",
    "set_gpu_device",
    "split_model",
    "split_sequential",
]
