"""Poses as features: from messages, TF or a URDF, in any rotation form, absolute or as steps."""
