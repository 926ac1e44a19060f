"""Whether this process runs a script that was written for torchft. `ftrt.compat` sets it."""

as_torchft = False
