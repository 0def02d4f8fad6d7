"""Moving bytes in and out of tensors. These modules need torch and the NumPy that it comes with, and nothing else."""
