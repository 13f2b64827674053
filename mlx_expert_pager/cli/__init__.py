"""The `mep` command: parse, call, print."""
