"""Describes the differences between the specs of two datasets."""

from clapboard.dataset.model import CameraShape, Column, DatasetSpec


def list_spec_differences(spec: DatasetSpec, reference: DatasetSpec, *, compare_encoding: bool = True) -> list[str]:
    """Return one line per difference, such as "fps: 60 here, 30 there", where `spec` is here and `reference` there.

    The frame rate and the features are always compared. `compare_encoding` adds the robot type and the codec.
    """
    comparisons = [("fps", f"{spec.fps:g}", f"{reference.fps:g}")]
    if compare_encoding:
        comparisons.append(("robot_type", spec.robot_type or "none", reference.robot_type or "none"))
        if spec.cameras and reference.cameras:
            comparisons.append(("codec", spec.codec, reference.codec))
    features, reference_features = spec.columns | spec.cameras, reference.columns | reference.cameras
    comparisons += [
        (key, _format_feature(features.get(key)), _format_feature(reference_features.get(key)))
        for key in features | reference_features
    ]
    return [f"{name}: {actual} here, {expected} there" for name, actual, expected in comparisons if actual != expected]


def _format_feature(feature: Column | CameraShape | None) -> str:
    if feature is None:
        return "absent"
    if isinstance(feature, CameraShape):
        return f"{feature.width}x{feature.height}{' depth' if feature.depth else ''}"
    return f"{feature.dtype} [{', '.join(feature.names)}]" if feature.names else f"one {feature.dtype}"
