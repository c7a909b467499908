"""The HTML report of `clapboard check`."""
