"""What a configuration would cost on a cluster, worked out without one."""
