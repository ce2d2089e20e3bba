"""The command line. JAX is imported only inside the commands, so that `--help` is fast."""
