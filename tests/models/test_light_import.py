import subprocess
import sys

PROGRAM = """
import sys
from manylora.config.engine import EngineConfig
from manylora.models.loading import light_import
from manylora.models.loading.spec import read_model_spec

read_model_spec(EngineConfig(model=sys.argv[1]))
assert not {"sympy", "accelerate", "llvmlite"} & sys.modules.keys()

light_import.ModuleType = None  # other threads may meet a stand-in, so there is no second one
light_import.import_config_validators()

from transformers.utils import type_validators
assert "silu" in type_validators.ACT2FN and "no such" not in type_validators.ACT2FN
from transformers.activations import get_activation
"""


def test_a_llama_needs_none_of_transformers_heavy_imports(tiny_llama):
    subprocess.run([sys.executable, "-c", PROGRAM, str(tiny_llama)], check=True)
