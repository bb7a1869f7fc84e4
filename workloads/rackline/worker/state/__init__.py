"""Keeps snapshots of the training state in the launchers' memory, and restores them after a restart.

In the launcher, without torch: `service`, `store`, `records` and `connection`. In a rank: `checkpointer`,
and the modules that it uses.
"""
