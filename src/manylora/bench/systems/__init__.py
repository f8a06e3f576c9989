"""The systems under test, which are timed in one of two ways.

A `System` runs a whole batch in one blocking call, in a process of its own, which alone imports it.
That is all that PEFT and sentence-transformers can do. A served system (`served.py`) is a `Send`:
it streams one request, so that a client can time each token.
"""

import os
import sys

from manylora.bench.plan import (
    LLAMA_CPP,
    OURS,
    PEFT,
    SENTENCE_TRANSFORMERS,
    VLLM,
    VLLM_DUAL,
    Session,
)
from manylora.bench.systems.system import System


def environment(system: str) -> dict[str, str]:
    """Variables for the system's process. vLLM would otherwise report usage, and probe for its own
    address.
    """
    if system not in (VLLM, VLLM_DUAL):
        return {}
    loopback = "lo" if sys.platform == "linux" else "lo0"
    return {
        "DO_NOT_TRACK": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", loopback),
        "NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", loopback),
        "VLLM_LORA_ENABLE_DUAL_STREAM": str(int(system == VLLM_DUAL)),
    }


def start_system(session: Session) -> System:
    if session.system in (PEFT, SENTENCE_TRANSFORMERS):
        from manylora.bench.systems.reference import Peft, SentenceTransformers

        return Peft(session) if session.system == PEFT else SentenceTransformers(session)
    if session.system == LLAMA_CPP:
        from manylora.bench.systems.llama_cpp import LlamaCpp

        return LlamaCpp(session)
    if session.streamed:
        from manylora.bench.systems.streams import Streams

        return Streams(session)
    from manylora.bench.systems.engines import Manylora, Vllm

    return Manylora(session) if session.system == OURS else Vllm(session)
