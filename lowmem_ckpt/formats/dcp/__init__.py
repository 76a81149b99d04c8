"""Folders of `torch.distributed.checkpoint` (DCP), which hold sharded state.

Importing DCP takes seconds. Only `reader`, `writer` and `private` may do so, and the rest of the
package imports the first two when it needs them.
"""
