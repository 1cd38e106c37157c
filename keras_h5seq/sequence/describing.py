"""A loader in one line, for its `repr`."""

from __future__ import annotations

from keras_h5seq.names import counted
from keras_h5seq.sequence.core import Core, Loader, core_of, setting_of


def describe(loader: Loader) -> str:
    core = core_of(loader)
    facts = [
        counted(loader.num_samples, "sample"),
        f"{counted(len(loader), 'batch', 'batches')} of {loader.batch_size:,}",
        *_kinds_of_view(core),
        f"epoch {core.epoch:,}",
        str(setting_of(loader)),
    ]
    stored = [f"{name}: {source.shape[1:]} {source.dtype}" for name, source in core.sources.named]
    return f"<{type(loader).__name__}: {', '.join(facts)}; stored {', '.join(stored)}>"


def _kinds_of_view(core: Core) -> list[str]:
    row_order = core.row_order
    if row_order.draw:
        kinds = ["resampled"]
    elif row_order.mix:
        kinds = ["mixed"]
    elif row_order.shuffle:
        kinds = ["shuffled"]
    else:
        kinds = ["in order"]
    if row_order.is_ordered:
        kinds.append("with training=True" if core.is_training else "for scoring")
    if row_order.bucketing:
        kinds.append("bucketed")
    if len(row_order.members) != core.sources.num_rows:
        kinds.append(f"a subset of {core.sources.num_rows:,} rows")
    kinds += [f"shard {index} of {count}" for index, count in row_order.shards]
    return kinds
