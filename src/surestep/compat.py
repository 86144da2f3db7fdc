"""Adapters for ported code."""

from surestep.integrations.mindformers import MFPipelineWithLossScaleCell

__all__ = ["MFPipelineWithLossScaleCell"]
