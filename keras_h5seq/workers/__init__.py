"""Makes batches ahead of a consumer, on threads or processes. Knows neither Keras nor HDF5."""
