"""Model families. Derive an architecture of your own from `Model`, from `Decoder` or from one of
them.
"""

from manylora.models.decoder import Decoder
from manylora.models.families.bert import Bert
from manylora.models.families.deepseek import DeepseekV2, DeepseekV3, Glm4MoeLite, Mistral4, Youtu
from manylora.models.families.distilbert import DistilBert
from manylora.models.families.gemma import Gemma, Gemma2, Gemma3
from manylora.models.families.gemma4 import Gemma4
from manylora.models.families.gpt2 import GPT2
from manylora.models.families.gpt_oss import GptOss
from manylora.models.families.granite4 import GraniteMoeHybrid
from manylora.models.families.lfm import Lfm2, Lfm2Moe, Lfm3
from manylora.models.families.llama import Llama
from manylora.models.families.mistral import Mistral
from manylora.models.families.modernbert import ModernBert
from manylora.models.families.moe import Mixtral, Qwen3_5Moe, Qwen3Moe, Qwen3Next
from manylora.models.families.nemotron_h import NemotronH
from manylora.models.families.phi3 import Phi3
from manylora.models.families.qwen import Qwen2, Qwen3
from manylora.models.families.qwen3_5 import Qwen3_5
from manylora.models.families.qwen4 import Qwen4, Qwen4Moe
from manylora.models.families.roberta import Roberta, XLMRoberta
from manylora.models.model import FastPath, Model

__all__ = [
    "GPT2",
    "Bert",
    "Decoder",
    "DeepseekV2",
    "DeepseekV3",
    "DistilBert",
    "FastPath",
    "Gemma",
    "Gemma2",
    "Gemma3",
    "Gemma4",
    "Glm4MoeLite",
    "GptOss",
    "GraniteMoeHybrid",
    "Lfm2",
    "Lfm2Moe",
    "Lfm3",
    "Llama",
    "Mistral",
    "Mistral4",
    "Mixtral",
    "Model",
    "ModernBert",
    "NemotronH",
    "Phi3",
    "Qwen2",
    "Qwen3",
    "Qwen3Moe",
    "Qwen3Next",
    "Qwen3_5",
    "Qwen3_5Moe",
    "Qwen4",
    "Qwen4Moe",
    "Roberta",
    "XLMRoberta",
    "Youtu",
]
