"""This package moves bytes in and out of tensors. It needs torch and NumPy, and nothing else."""
