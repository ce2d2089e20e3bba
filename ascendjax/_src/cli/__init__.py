"""The command line. Modules here import JAX inside commands only, so `--help` is instant."""
