"""Region features: HDF5 layouts, importers, boxes, statistics and adapters."""
