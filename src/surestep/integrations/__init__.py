"""Adapters to other frameworks. Each is imported by name, since the frameworks are optional."""
