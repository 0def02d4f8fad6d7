"""What a pass reports in the resource's status. Pure."""
