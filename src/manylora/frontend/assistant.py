"""Finds a draft head that is a model of its own, such as Gemma 4's assistant."""

from dataclasses import replace

from manylora.config.args import EngineArgs
from manylora.config.engine import EngineConfig
from manylora.sources import DiskCache, fetch_model


def with_assistant(config: EngineConfig, args: EngineArgs, cache: DiskCache) -> EngineConfig:
    """Download the draft head that --speculative-config names, if it names one."""
    speculation = config.speculation
    if not speculation or not speculation.assistant:
        return config
    if speculation.assistant == args.model:  # vLLM also takes the model as its own head's source
        return replace(config, speculation=speculation._replace(assistant=None))
    folder = fetch_model(speculation.assistant, token=args.hf_token, cache=cache)
    return replace(config, speculation=speculation._replace(assistant=str(folder)))
