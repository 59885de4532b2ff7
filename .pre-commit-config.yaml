# The hooks run the tools in this checkout's .venv, so that their versions are those of .ci/run.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: jobs/local ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: jobs/local ruff format
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: jobs/local mypy
        language: system
        files: ^mpilin/
        pass_filenames: false
      - id: import-layers
        name: import layers
        entry: jobs/local lint-imports
        language: system
        files: ^mpilin/
        pass_filenames: false
