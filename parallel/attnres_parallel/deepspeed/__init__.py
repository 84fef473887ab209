"""`parallel.engine=deepspeed`: ZeRO stages 1 to 3, with offload to the CPU."""
