"""Calls that Keras runs in several processes at once, where it does not divide the rows itself."""

from __future__ import annotations

import collections
import hashlib
import sys

import keras
import numpy as np

from keras_h5seq.sequence.core import Loader, change, core_of
from keras_h5seq.sequence.resuming import fingerprints


def divide_among_ranks(loader: Loader, model: keras.Model) -> tuple[int, int] | None:
    """The shard that this rank trains on, if torch's other ranks hold the same rows.

    All ranks must call it. Under `seed=None`, those that share rows take the first one's seed.
    """
    torch = sys.modules.get("torch")
    # A Keras without `ddp_model` does not join the ranks' models, so each needs all of its rows.
    if torch is None or not hasattr(model, "ddp_model") or keras.distribution.distribution():
        return None
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    core = core_of(loader)
    rank = torch.distributed.get_rank()
    own = np.array([_digest_of_batches(loader, rank), core.row_order.seed % 2**63], np.int64)
    tensor = keras.ops.convert_to_tensor(own, "int64")  # which is on this rank's device
    gathered = [tensor.clone() for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(gathered, tensor)
    digests, seeds = zip(*(each.tolist() for each in gathered), strict=True)

    peers = [other for other, digest in enumerate(digests) if digest == digests[rank]]
    # Groups of unequal size would take unequal steps, and wait for each other for ever.
    if len(peers) == 1 or set(collections.Counter(digests).values()) != {len(peers)}:
        return None
    if core.draws_seeds:
        change(loader, row_order=core.row_order.replace(seed=seeds[peers[0]]))
    return peers.index(rank), len(peers)


def require_one_process_to_predict() -> None:
    jax = sys.modules.get("jax")
    if keras.config.backend() != "jax" or keras.distribution.distribution() is None:
        return
    if jax and jax.process_count() > 1:
        raise ValueError(
            "Keras cannot gather predictions from several JAX processes. Take weights = "
            "model.get_weights(), call keras.distribution.set_distribution(None), and give those "
            "weights to a newly built model. Each process can then predict by itself, on the whole "
            "loader or on a shard()."
        )


def _digest_of_batches(loader: Loader, rank: int) -> int:
    """A number that is equal for ranks whose loaders would serve the same batches."""
    core = core_of(loader)
    row_order = core.row_order
    if row_order.shards:  # the user has dealt the rows out
        return rank
    seed = None if core.draws_seeds else row_order.seed
    rows = (fingerprints.of_rows(row_order), fingerprints.of_data(core.sources))
    text = repr((rows, seed, core.epoch, row_order.batch_size, len(row_order)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")
