"""The numerical lag estimator: optical flow and joint positions in, a lag and its standard error out."""
