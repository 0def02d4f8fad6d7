"""The engine client calls engines over HTTP. No connection object leaves this package."""
