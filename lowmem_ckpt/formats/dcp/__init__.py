"""Folders of `torch.distributed.checkpoint` (DCP), which hold sharded state.

Importing DCP takes seconds. Only `plugin` does so, and is itself imported only when it is needed.
"""
