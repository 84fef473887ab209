"""The parts of `make gpu-check`. Each can be run alone."""
