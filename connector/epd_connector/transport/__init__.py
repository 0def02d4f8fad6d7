"""How ranks talk: leases over ZeroMQ, bytes over plain TCP. Nothing here needs torch."""
