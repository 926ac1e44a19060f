"""`lightning.Trainer(strategy=Strategy())`. docs/lightning.md describes it.

Lightning's loops are private, so pyproject.toml admits only the versions that have been tested.
"""

from ftrt.integrations.lightning.strategy import Strategy

__all__ = ["Strategy"]
