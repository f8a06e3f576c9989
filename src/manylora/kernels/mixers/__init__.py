"""The layers through which tokens reach each other: a folder for each `MixerKind`."""
