"""HDF5 and npz datasets."""
