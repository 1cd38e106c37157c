"""One sample at a time from h5py, as torch's DataLoader and Grain take them. It needs no Keras."""

import h5py
import hdf5plugin  # noqa: F401


class Samples:
    """Each worker opens the files itself. With `stack`, each holds one sample."""

    def __init__(self, paths, count, stack=False, dtype=None):
        self.paths, self.count, self.stack, self.dtype = paths, count, stack, dtype
        self.opened = {}

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        if self.stack:
            with h5py.File(self.paths[row]) as file:
                return file["x"][()], file["y"][()]
        owner, row = divmod(row, self.count // len(self.paths))
        if owner not in self.opened:
            file = h5py.File(self.paths[owner])
            self.opened[owner] = file["x"], file["y"]
        x, y = self.opened[owner]
        return x[row].astype(self.dtype or x.dtype, copy=False), y[row]

    def __getstate__(self):
        return {**vars(self), "opened": {}}
