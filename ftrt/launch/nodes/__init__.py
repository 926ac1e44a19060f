"""Replicas that span machines. Node 0 decides, and the other nodes' launchers follow its orders."""
