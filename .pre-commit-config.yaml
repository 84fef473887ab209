# The hooks use the pinned tools that `make test` installs into .venv, so they agree with CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: import-linter
        name: import layers
        entry: .venv/bin/lint-imports --no-logo
        language: system
        types: [python]
        pass_filenames: false
