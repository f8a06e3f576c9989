"""Finds out, before the engine starts, whether AWQ or SmoothQuant rescaled the base, and how."""

import logging
from dataclasses import replace
from pathlib import Path

import cloudpickle

from manylora.concurrency.processes import describe_exit, start_module
from manylora.config.args import EngineArgs
from manylora.config.engine import EngineConfig, Rescaling
from manylora.errors import ConfigError, NotFoundError, SourceError, UnavailableError
from manylora.sources import DiskCache
from manylora.sources.comparisons import Comparison, keep_comparison, read_comparison
from manylora.sources.fetch import Fetcher
from manylora.sources.fingerprint import base_fingerprint
from manylora.sources.provenance import card_original, may_hide_rescaling, rescaling_evidence
from manylora.sources.s3 import is_s3

logger = logging.getLogger(__name__)


def with_rescaling(config: EngineConfig, args: EngineArgs, cache: DiskCache) -> EngineConfig:
    """Add to the config how the base was rescaled, if it was.

    Raises only if --original-model is of no use. Otherwise adapters may be refused later.
    """
    if args.ignore_rescaling or config.load_format == "dummy":
        return config
    if args.original_model:
        rescaling = _from_flag(config, args, args.original_model, cache)
    else:
        rescaling = _from_card(config, args, cache)
    if rescaling and rescaling.scales:
        logger.info(
            "%s was rescaled. Its scales are folded into adapters trained on %s.",
            rescaling.names[0],
            rescaling.original,
        )
    elif rescaling:
        logger.warning(
            "Adapters from the base's original are refused without --original-model: %s %s",
            rescaling.problem,
            rescaling.detail,
        )
    return replace(config, rescaling=rescaling)


def _from_flag(
    config: EngineConfig, args: EngineArgs, original: str, cache: DiskCache
) -> Rescaling | None:
    fingerprint = base_fingerprint(Path(config.model))
    comparison = read_comparison(cache.root, fingerprint)
    if comparison is None or comparison.original != original or comparison.mismatch:
        comparison = _compare_in_child(config, original, args.hf_token)
        if comparison.mismatch:
            raise ConfigError(
                f"--original-model is {original}, but {args.model} was not made from it: "
                f"{comparison.mismatch}. Give the model, and the revision, that was quantized."
            )
        keep_comparison(cache.root, fingerprint, comparison)
    if not comparison.is_rescaled:
        return None
    return Rescaling(names=_names(config, args), original=original, scales=comparison.scales)


def _from_card(config: EngineConfig, args: EngineArgs, cache: DiskCache) -> Rescaling | None:
    folder = Path(config.model)
    evidence = rescaling_evidence(folder)
    if not evidence and not may_hide_rescaling(folder):
        return None
    names = _names(config, args)
    fingerprint = base_fingerprint(folder)
    comparison = read_comparison(cache.root, fingerprint)

    if comparison is None or comparison.mismatch:
        original = None
        try:
            # S3's card is not downloaded.
            source = args.model if is_s3(args.model) else config.model
            original = card_original(Fetcher(cache).open(source))
            if original is None:
                return _unnamed(names, evidence)
            if comparison is None or comparison.original != original:
                comparison = _compare_in_child(config, original, args.hf_token)
                keep_comparison(cache.root, fingerprint, comparison)
        except (ConfigError, NotFoundError, SourceError) as error:
            return _unreadable(names, original, evidence, error)

    if comparison.mismatch and (evidence or comparison.is_rescaled):
        problem = (
            "this base was rescaled before it was quantized, and was not made from the model that "
            f"its card names: {comparison.mismatch}."
        )
        detail = f"The card names {comparison.original}."
        return Rescaling(names=names, original=comparison.original, problem=problem, detail=detail)
    if not comparison.is_rescaled:
        return None
    return Rescaling(names=names, original=comparison.original, scales=comparison.scales)


def _names(config: EngineConfig, args: EngineArgs) -> tuple[str, ...]:
    if args.revision and "@" not in args.model:  # the original may be another branch
        return f"{args.model}@{args.revision}", config.model
    return args.model, config.model


def _unnamed(names: tuple[str, ...], evidence: str | None) -> Rescaling | None:
    if not evidence:
        return None
    problem = f"{_declared(evidence)}, and no model card names its original."
    return Rescaling(names=names, original=None, problem=problem)


def _unreadable(
    names: tuple[str, ...], original: str | None, evidence: str | None, error: Exception
) -> Rescaling | None:
    is_outage = isinstance(error, UnavailableError)
    if evidence:
        problem = f"{_declared(evidence)}, and its original cannot be read (the log says why)."
    elif is_outage:  # the next start must not give other answers
        problem = (
            "only its original can show whether this base was rescaled, and that could not be "
            "reached at start-up."
        )
    else:
        logger.warning(
            "The base is taken to be plainly rounded, as its original cannot be read. %s", error
        )
        return None
    return Rescaling(
        names=names, original=original, problem=problem, detail=str(error), is_outage=is_outage
    )


def _declared(evidence: str) -> str:
    return f"this base was rescaled before it was quantized ({evidence})"


def _compare_in_child(config: EngineConfig, original: str, token: str | bool | None) -> Comparison:
    logger.info(
        "Comparing the base with %s, to see how it was rescaled. This is done once.", original
    )
    process, connection = start_module("manylora.models.rescaling.recover")
    try:
        with connection:
            connection.send_bytes(cloudpickle.dumps((config, original, token)))
            answer = connection.recv()
    except (EOFError, OSError):
        raise UnavailableError(
            f"The process that read {original} {describe_exit(process.wait())}."
        ) from None
    finally:
        process.kill()
        process.wait()
    if isinstance(answer, BaseException):
        raise answer
    return answer
