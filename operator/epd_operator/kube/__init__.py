"""Calls the API server and reads its objects, for both the controller and the commands."""
