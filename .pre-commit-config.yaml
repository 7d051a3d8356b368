# Local hooks, so that a commit is checked by the same versions as `make lint` and CI use.
repos:
  - repo: local
    hooks:
      - id: format
        name: ruff format
        language: system
        entry: sh -c 'make --silent .venv/installed && .venv/bin/ruff format --force-exclude "$@"' --
        types: [python]
        require_serial: true
      - id: lint
        name: make lint
        language: system
        entry: make --silent lint
        files: (\.py|pyproject\.toml)$
        pass_filenames: false
