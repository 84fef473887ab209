"""The job's processes: joining them, their groups and collectives, the watchdog, and how kernels are launched."""
