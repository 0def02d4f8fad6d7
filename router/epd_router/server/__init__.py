"""The server is the router's HTTP side: its routes, the API keys, and bodies in and JSON or events out."""
