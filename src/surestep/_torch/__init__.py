"""Every private torch API that surestep uses, so that a change in torch shows here first."""
