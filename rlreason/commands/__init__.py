"""The subcommands of `rlreason`."""
