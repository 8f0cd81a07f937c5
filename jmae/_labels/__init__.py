"""Label equality, for rows, columns, coordinates, outputs, groups and merges.

Labels are compared by value, regardless of their container. Times are compared as instants, in any
time zone or resolution, and a time with a zone can't be compared with a naive one. Floats are
compared in the narrower dtype.

    axes.py        gets the labels on an axis of an xarray array or a frame
    values.py      converts labels to Python values, for storage and display
    levels.py      splits tuple labels into levels, each of which follows these rules
    columns.py     decodes Arrow and polars dtypes, or rejects them
    keys.py        reads labels from any container, as `Keys`
    compare.py     converts two `Keys` to one dtype, in which `==` is label equality
    indexer.py     finds the indices of keys among an axis's labels, on the host or a device
    lookups.py     implements the lookup tables and searches that the indexer uses
    distinct.py    factorizes a column into its distinct labels and each element's index
    categories.py  stores a categorical's order for later merges
    digest.py      serializes labels in a stable format, for checkpoint keys and cluster draws
    matching.py    matches two lists of labels, or describes their differences
    joining.py     joins the labels of several states, and drops levels
"""
