"""This is the router's part in each connector's protocol. The pipeline knows no connector by name."""
