"""Takes: finding them in a recording, correcting them, and deciding which become episodes."""
