"""How a step runs on each kind of device."""
