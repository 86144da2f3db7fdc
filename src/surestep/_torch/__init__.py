"""Every private torch API that surestep uses, so that a change in torch shows here first.

Each is looked up when its feature is used, under a `Feature` that says what has broken if it is gone.
"""
