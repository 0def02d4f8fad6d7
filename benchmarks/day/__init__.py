"""A simulated day of chat and documents, under the autoscaler and on fixed layouts."""
