"""Calls to the API server, and questions about its objects. The controller and the commands share them."""
