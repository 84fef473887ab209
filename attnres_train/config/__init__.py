"""The configuration: composed by Hydra, then turned into checked dataclasses once."""
