"""PushCube: a simulated planar arm, with cameras and a scripted operator, that pushes a cube onto a target."""
