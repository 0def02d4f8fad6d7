"""Each pool's links, ports, disks, volumes and flags, worked out from the fields. Checks and rendering share it."""
