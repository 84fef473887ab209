"""The checks of `make gpu-check`. Most have a small twin for the CPU, so that their code is tested without a GPU."""
