"""Discovery follows the cluster's pods, and keeps the endpoint registry up to date."""
