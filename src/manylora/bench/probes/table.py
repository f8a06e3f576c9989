"""The probes of `manylora bench probe`.

Each is a module with a `SUMMARY`, `add_flags(parser)` and `run(args, scratch, recorder)`. It
imports the engine only when it runs, so that the command starts at once.
"""

from manylora.bench.probes import (
    dora_load,
    expert_load,
    frontend,
    noisy_neighbour,
    registry,
    router,
    small_card,
    speculation,
    stream_gaps,
    updates,
)

PROBES = {
    "noisy-neighbour": noisy_neighbour,
    "updates": updates,
    "registry": registry,
    "frontend": frontend,
    "router": router,
    "speculation": speculation,
    "stream-gaps": stream_gaps,
    "small-card": small_card,
    "expert-load": expert_load,
    "dora-load": dora_load,
}
