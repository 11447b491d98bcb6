"""vLLM's own command line, for a CPU. It is run from a repro folder, with that folder's environment."""

# Importing the repro's script sets its variables and applies its shims, also in each process that vLLM spawns.
import candidate  # noqa: F401

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
