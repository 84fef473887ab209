"""From Hydra's groups, files and overrides to checked dataclasses, for any schema. `schema/` has ours."""
