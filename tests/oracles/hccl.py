"""HCCL's ReduceScatter algorithms, message by message. Each rank has a buffer of R shards.

A message is added into the receiver's buffer in the partials' own dtype. Each function takes
(R, m, n) partials and returns (R, m / R, n) shards.
"""

import numpy as np


def _buffers(partials):
    return partials.reshape(len(partials), len(partials), -1).copy()


def _outputs(buffers, n):
    return np.stack([buffers[rank, rank].reshape(-1, n) for rank in range(len(buffers))])


@np.errstate(all="ignore")
def mesh(partials):
    """Each rank in turn sends every other rank the shard that belongs to it."""
    buffers = _buffers(partials)
    for sender in range(len(buffers)):
        for receiver in set(range(len(buffers))) - {sender}:
            buffers[receiver, receiver] += buffers[sender, receiver]
    return _outputs(buffers, partials.shape[-1])


@np.errstate(all="ignore")
def chunked_mesh(partials):
    """Shards are cut into R - 1 pieces. In each step a rank sends each peer a different piece."""
    buffers, ranks = _buffers(partials), len(partials)
    pieces = np.array_split(np.arange(buffers.shape[2]), ranks - 1)
    for step in range(ranks - 1):
        for sender in range(ranks):
            for number, piece in enumerate(pieces):
                receiver = (sender - 1 - (step + number) % (ranks - 1)) % ranks
                buffers[receiver, receiver, piece] += buffers[sender, receiver, piece]
    return _outputs(buffers, partials.shape[-1])


@np.errstate(all="ignore")
def nhr(partials):
    """In each step a rank hands half of its remaining shards to one twice as far below it."""
    buffers, ranks, distance = _buffers(partials), len(partials), 1
    while distance < ranks:
        sent = buffers.copy()
        for sender in range(ranks):
            receiver = (sender - distance) % ranks
            for count in range((ranks - 1 + distance) // (2 * distance)):
                shard = (receiver - 2 * distance * count) % ranks
                buffers[receiver, shard] += sent[sender, shard]
        distance *= 2
    return _outputs(buffers, partials.shape[-1])
