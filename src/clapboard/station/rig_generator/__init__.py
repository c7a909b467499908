"""`clapboard init`: generates a commented rig file from a bag, the live graph or connected devices."""
