"""Publishing from all ranks of a trainer, none of which holds the whole model.

The cut into blocks defines the version hash, and does not follow the ranks' shards. So each block
has an *owner*, which keeps its host copy, and hashes and codes it (`owner.py`). Every rank works
out the same owners (`plan.py`), and sends them what has changed in its shards (`handing.py`). The
first rank is the *signer*: it runs the node, and gets only frames and hashes (`remote.py`).
"""
