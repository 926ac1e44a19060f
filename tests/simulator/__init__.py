"""A deterministic world around the real lighthouse, manager server and rank machines."""
