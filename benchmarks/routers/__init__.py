"""This runs routers in front of engines that respond at once, with clients that cost little."""
