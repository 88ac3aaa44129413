"""One node for a whole host: other processes attach to it, and take its versions.

Weights and changes pass through anonymous shared memory, whose descriptors go over a Unix socket
that answers only the node's user. So nothing has a name that another user could open, nothing
counts against /dev/shm, and the kernel frees whatever a killed process held.
"""
