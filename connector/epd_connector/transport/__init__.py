"""This package connects ranks: leases go over ZeroMQ, and data over TCP. Nothing here needs torch."""
