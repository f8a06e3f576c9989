"""The answers of transformers, PEFT and sentence-transformers, none of which is on the serving
path.
"""

import importlib.util
import json
import tempfile
import warnings
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from manylora.check.case import Case
from manylora.check.expanded import expand_base
from manylora.check.images import ImageProbe, reference_inputs, sentence_input
from manylora.check.probes import Answers, Probes
from manylora.check.restore import stored_tensors, write_folders
from manylora.check.unscaled import remove_scales
from manylora.errors import ConfigError
from manylora.models import Decoder
from manylora.models.families.padding import own_pad_id
from manylora.models.pooling.label_tokens import OVERRIDES, read_logit_score
from manylora.models.pooling.recipe import MODES, folder_files

_IMAGE_INPUTS = (
    *("pixel_values", "image_grid_thw", "image_position_ids", "image_sizes"),
    *("mm_token_type_ids", "token_type_ids"),
)


@dataclass
class References:
    base: Answers | None = None
    """None if the base has no trained head."""
    peft: Answers | None = None
    merged: Answers | None = None
    as_stored: Answers | None = None
    """PEFT's, from keys that the loader had to repair."""
    without_tower: np.ndarray | None = None
    """PEFT's for the picture, with the adapter's part on the vision tower switched off."""
    notes: list[str] = field(default_factory=list)


def require_libraries(case: Case) -> None:
    by_sentences = case.base.task == "embed" or (
        case.base.task == "classify" and case.sentences.messages
    )
    if by_sentences and case.model_spec.tower:
        try:
            transformers.AutoProcessor.from_pretrained(case.folder)
        except (ImportError, OSError, ValueError) as error:
            raise ConfigError(
                "The comparison needs this model's processor, and most need torchvision: "
                f"{' '.join(str(error).split()):.300}"
            ) from None
    for library in ("peft", "sentence_transformers")[: 2 if by_sentences else 1]:
        if importlib.util.find_spec(library) is None:
            raise ConfigError(
                f"The comparison needs {library}. In the clone, run: pip install '.[check]'"
            )


def ask_references(case: Case, probes: Probes, device: str, dtype: str) -> References:
    found = References()
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        root = Path(scratch)
        quantization = case.base.quantization
        if quantization or case.scales:
            case = expand_base(case, root / "base", getattr(torch, dtype))
        if case.scales:
            remove_scales(case, case.scales)
            found.notes.append(
                "The base's scales are folded into the adapter. PEFT ran on the base without them."
            )
        if quantization:
            found.notes.append(
                f"PEFT ran on the values of the base's {quantization} weights, expanded to {dtype}."
            )
        if quantization == "fp8":
            found.notes.append(
                "In 16 bits, a GPU may also round activations to FP8, which widens the gap to PEFT."
            )
        folder, as_stored = write_folders(case, root, found.notes)
        loading = {"dtype": getattr(torch, dtype), "attn_implementation": "eager"}

        def open_model(adapted: bool) -> _Reference:
            return _Reference(case, Path(tempfile.mkdtemp(dir=root)), device, loading, adapted)

        if not any(site.untrained for site in case.base.sites.values()):
            found.base = open_model(False).answer(probes)
        # PEFT raises whatever its layers raise, and each such failure is a finding.
        if as_stored:
            try:
                found.as_stored = open_model(True).with_adapter(as_stored).answer(probes)
            except Exception as error:
                found.notes.append(
                    f"PEFT itself cannot load the keys as they are stored ({error!r:.200})."
                )
        try:
            model = open_model(True).with_adapter(folder)
            found.peft = model.answer(probes)
            if probes.image and case.changes_tower:
                found.without_tower = model.answer_without_tower(probes)
        except Exception as error:
            found.notes.append(f"PEFT cannot run this adapter ({error!r:.500}).")
            return found
        try:
            model.peft.merge_and_unload()
            found.merged = model.answer(probes)
        except Exception as error:
            found.notes.append(f"PEFT cannot merge this adapter ({error!r:.200}).")
    return found


class _Reference:
    """The base in transformers.

    If `adapted`, with the adapter's vocabulary, labels and pooling, ready for PEFT.
    """

    _model: Any
    _activates = False
    """Only PEFT's own wrapper looks for an aLoRA's invocation."""

    def __init__(
        self, case: Case, scratch: Path, device: str, loading: dict[str, Any], adapted: bool
    ) -> None:
        self._case = case
        task = case.base.task
        trust: dict[str, Any] = {"trust_remote_code": case.args.trust_remote_code}
        given = case.args.hf_overrides or {}
        overrides = {
            name: value
            for name, value in given.items()
            if name not in ("architectures", *OVERRIDES)
        }
        own_files = (case.weights.files if adapted else {}).get
        self._tokens = read_logit_score(own_files) or case.model_spec.model.label_tokens
        if task == "embed":
            from sentence_transformers import SentenceTransformer

            _lay_out_embedder(case, scratch, adapted)
            self._embedder = SentenceTransformer(
                str(scratch),
                device=device,
                model_kwargs=dict(loading),
                config_kwargs=overrides,
                **trust,
            )
            tokenizer = self._embedder.tokenizer
            self._model = self._embedder[0].auto_model
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        else:
            auto: Any = transformers.AutoModelForCausalLM
            # For some, the class above has no tower.
            if case.model_spec.tower or any(".language_model." in name for name in case.base.sites):
                auto = transformers.AutoModelForImageTextToText
            if task == "classify" and not self._tokens:
                auto = transformers.AutoModelForSequenceClassification
                if adapted and case.label_count != len(case.model_spec.labels):
                    overrides = {
                        name: value for name, value in overrides.items() if "label" not in name
                    }
                    overrides |= {"num_labels": case.label_count, "ignore_mismatched_sizes": True}
            self._model = auto.from_pretrained(case.folder, **loading, **trust, **overrides).to(
                device
            )
            if (
                task == "classify"
                and not self._tokens
                and isinstance(case.model_spec.model, Decoder)
            ):
                config = self._model.config.get_text_config()
                config.pad_token_id = own_pad_id(
                    own_files, folder_files(case.folder), config.pad_token_id
                )
            if task == "classify" and case.sentences.messages:
                from sentence_transformers import CrossEncoder

                _lay_out(
                    case,
                    scratch,
                    {
                        name: data
                        for name, data in case.weights.files.items()
                        if name != "config.json"
                    },
                )
                self._renderer = CrossEncoder(str(scratch), device="cpu", **trust)
        self._vocab_size = case.weights.vocab_size if adapted else case.base_vocab_size
        if self._vocab_size != case.base_vocab_size:
            self._resize()
        self._model.eval()

    def _resize(self) -> None:
        self._model.resize_token_embeddings(self._vocab_size, mean_resizing=False)
        tables = tuple(
            site.name for site in self._case.base.sites.values() if site.resizes == "token_table"
        )
        for name, module in self._model.named_modules():
            if name and any(f".{table}".endswith(f".{name}") for table in tables):
                known = self._case.base_vocab_size
                # Unless the adapter brings these rows.
                module.weight[known:] = module.weight[:known].float().mean(0)
        added = stored_tensors(self._case, "new_embeddings")
        sides = {
            "input": self._model.get_input_embeddings(),
            "output": self._model.get_output_embeddings(),
        }
        for name, side in sides.items():
            if side is not None and (rows := added.get(f"{name}_embeddings")) is not None:
                side.weight[-len(rows) :] = rows

    def with_adapter(self, folder: Path) -> "_Reference":
        from peft import PeftModel

        # Changes the model in place.
        self.peft = PeftModel.from_pretrained(self._model, folder).eval()
        self._activates = bool(self._case.weights.invocation)
        return self

    def answer(self, probes: Probes) -> Answers:
        if self._case.base.task == "generate":
            answers = [self._logprobs(tokens) for tokens in probes.token_ids]
            if probes.image:
                answers.append(self._image_logprobs(probes.image))
            return answers
        inputs: list[Any] = list(probes.texts)
        if probes.image:
            inputs.append(sentence_input(self._case, probes.image))
        if self._case.base.task == "embed":
            options: dict[str, Any] = {"convert_to_tensor": True, "show_progress_bar": False}
            return [self._embedder.encode(each, **options).float().cpu().numpy() for each in inputs]
        return [self._logits(probes.query, each) for each in inputs]

    def answer_without_tower(self, probes: Probes) -> np.ndarray:
        """The answer for the picture alone."""
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils import ModulesToSaveWrapper

        sites = self._case.base.sites
        tower = [f".{name}." for name in self._case.weights.changes if sites[name].stage != "text"]
        switched = [
            module
            for name, module in self._model.named_modules()
            if isinstance(module, BaseTunerLayer | ModulesToSaveWrapper)
            and any(f".{name}." in site for site in tower)
        ]
        for module in switched:
            module.enable_adapters(False)
        [answer] = self.answer(replace(probes, texts=(), token_ids=()))
        for module in switched:
            module.enable_adapters(True)
        return answer

    def _image_logprobs(self, probe: ImageProbe) -> np.ndarray:
        if max(probe.token_ids) >= self._vocab_size:
            return np.empty(0)
        inputs = transformers.BatchFeature(reference_inputs(self._case, probe))
        inputs = inputs.to(self._model.device, self._model.dtype)
        first = len(probe.token_ids) - probe.num_scored
        logits = self._model(**inputs, use_cache=False).logits[0, first - 1 : -1].float()
        scored = inputs["input_ids"][0, first:, None]
        return logits.log_softmax(-1).gather(1, scored)[:, 0].cpu().numpy()

    def _logprobs(self, tokens: list[int]) -> np.ndarray:
        known = list(takewhile(lambda token: token < self._vocab_size, tokens))
        if not known:
            return np.empty(0)
        ids = torch.tensor(known, device=self._model.device)
        logits = (
            (self.peft if self._activates else self._model)(input_ids=ids[None])
            .logits[0, :-1]
            .float()
        )
        return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].cpu().numpy()

    def _logits(self, query: str | None, text: Any) -> np.ndarray:
        texts = (text,) if query is None else (query, text)
        tokenizer = self._case.tokenizer
        longest = min(self._case.model_spec.max_model_len, tokenizer.model_max_length)
        if self._case.sentences.messages:
            renderer = self._renderer
            renderer.tokenizer.pad_token = (
                renderer.tokenizer.pad_token or renderer.tokenizer.eos_token
            )
            prompt = renderer.prompts.get(renderer.default_prompt_name or "")
            features = renderer.preprocess(
                [text if query is None else (query, text)], prompt=prompt
            )
            names = _IMAGE_INPUTS if isinstance(text, dict) else ()
            kept = {name: features[name] for name in ("input_ids", *names) if name in features}
            inputs: Any = transformers.BatchFeature(kept).to(self._model.dtype)
        else:
            inputs = tokenizer(*texts, truncation=True, max_length=longest, return_tensors="pt")
        if inputs["input_ids"].max() >= self._vocab_size:
            return np.empty(0)
        logits = self._model(**inputs.to(self._model.device)).logits.float()
        return (self._tokens.read(logits[:, -1]) if self._tokens else logits)[0].cpu().numpy()


def _lay_out_embedder(case: Case, folder: Path, adapted: bool) -> None:
    """The base's files as a sentence-transformers folder, with the adapter's pooling and tokenizer
    over them.
    """
    own = {
        name: data for name, data in case.weights.files.items() if adapted and name != "config.json"
    }
    if "modules.json" not in own and not (case.folder / "modules.json").exists():
        paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        modules = [
            {
                "idx": index,
                "name": str(index),
                "path": path,
                "type": f"sentence_transformers.models.{kind}",
            }
            for index, (kind, path) in enumerate(paths.items())
        ]
        model = case.model_spec.model
        pooling: dict[str, Any] = {switch: mode == model.pooling for mode, switch in MODES.items()}
        pooling["word_embedding_dimension"] = model.config.hidden_size
        own |= {
            "modules.json": json.dumps(modules).encode(),
            "1_Pooling/config.json": json.dumps(pooling).encode(),
        }
    _lay_out(case, folder, own)


def _lay_out(case: Case, folder: Path, own: dict[str, bytes]) -> None:
    for name, data in own.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    for entry in case.folder.iterdir():
        if not (folder / entry.name).exists() and not entry.name.startswith("adapter_"):
            (folder / entry.name).symlink_to(entry.absolute())
