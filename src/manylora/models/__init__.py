"""Model families. Derive an architecture of your own from `Model`, from `Decoder` or from one of them."""

from manylora.models.bert import Bert
from manylora.models.decoder import Decoder
from manylora.models.distilbert import DistilBert
from manylora.models.gemma import Gemma, Gemma2, Gemma3
from manylora.models.gemma4 import Gemma4
from manylora.models.gpt2 import GPT2
from manylora.models.gpt_oss import GptOss
from manylora.models.llama import Llama
from manylora.models.loading.blueprint import Blueprint as Blueprint
from manylora.models.loading.blueprint import build as build
from manylora.models.mistral import Mistral
from manylora.models.model import FastPath, Model
from manylora.models.modernbert import ModernBert
from manylora.models.moe import Mixtral, Qwen3_5Moe, Qwen3Moe
from manylora.models.phi3 import Phi3
from manylora.models.qwen import Qwen2, Qwen3
from manylora.models.qwen3_5 import Qwen3_5
from manylora.models.roberta import Roberta, XLMRoberta

__all__ = [
    "GPT2",
    "Bert",
    "Decoder",
    "DistilBert",
    "FastPath",
    "Gemma",
    "Gemma2",
    "Gemma3",
    "Gemma4",
    "GptOss",
    "Llama",
    "Mistral",
    "Mixtral",
    "Model",
    "ModernBert",
    "Phi3",
    "Qwen2",
    "Qwen3",
    "Qwen3Moe",
    "Qwen3_5",
    "Qwen3_5Moe",
    "Roberta",
    "XLMRoberta",
]
