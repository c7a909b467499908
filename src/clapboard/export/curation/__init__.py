"""Removes takes by their findings during an export, or by name afterwards."""
