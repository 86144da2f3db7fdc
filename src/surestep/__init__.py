"""A PyTorch training step that cannot silently go wrong, and costs less than an unguarded one."""
