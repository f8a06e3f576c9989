"""Draft heads for tiny models, with references in transformers' own modules."""

from copy import deepcopy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from manylora.config.speculation import read_speculation
from manylora.scheduler.drafts.lookup import LookupProposer
from manylora.scheduler.drafts.proposals import Acceptance, Proposal, Source

DEFAULT = read_speculation(None).speculation


@pytest.fixture
def always_drafting(monkeypatch):
    """Every proposal is verified, however often its source has been wrong."""
    monkeypatch.setattr(Acceptance, "rate", lambda *_: 0.99)


def propose_by(guess, monkeypatch):
    def propose(_, sequence, most):
        return Proposal(len(sequence.tokens), guess(sequence, most), Source("test", 0.8))

    monkeypatch.setattr(LookupProposer, "propose", propose)


class Mtp(nn.Module):
    """A head in Qwen's layout, for a model with this config."""

    def __init__(self, config):
        super().__init__()
        config = deepcopy(config.get_text_config())
        config.num_hidden_layers = 1
        if getattr(config, "layer_types", None):
            config.layer_types = ["full_attention"]
        self.model = transformers.AutoModel.from_config(config)
        self.model.embed_tokens = None
        self.pre_fc_norm_embedding = deepcopy(self.model.norm)
        self.pre_fc_norm_hidden = deepcopy(self.model.norm)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)

    def forward(self, next_embeddings, states):
        joined = [self.pre_fc_norm_embedding(next_embeddings), self.pre_fc_norm_hidden(states)]
        inputs = self.fc(torch.cat(joined, -1))
        return self.model(inputs_embeds=inputs, use_cache=False).last_hidden_state

    def save_into(self, folder):
        own = {f"mtp.{key.removeprefix('model.')}": each for key, each in self.state_dict().items()}
        path = folder / "model.safetensors"
        save_file(load_file(path) | own, path, {"format": "pt"})

    @torch.no_grad()
    def guess(self, model, tokens, count):
        """The logits of each guess after `tokens`."""
        embed = model.get_input_embeddings()
        ids = torch.tensor([tokens])
        states = model(input_ids=ids[:, :-1], output_hidden_states=True).hidden_states[-1]
        logits = []
        for _ in range(count):
            out = self(embed(ids[:, 1:]), states)[:, -1:]
            logits.append(model.get_output_embeddings()(out)[0, 0])
            ids = torch.cat([ids, logits[-1].argmax().view(1, 1)], 1)
            states = torch.cat([states, out], 1)
        return logits


def _perturbed(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.1 if parameter.dim() == 1 else 0.02))
    return module.eval()


def add_mtp(base):
    head = _perturbed(Mtp(transformers.AutoConfig.from_pretrained(base)))
    head.save_into(base)
    return head


def save_assistant(base, folder, clustered=False):
    text = transformers.AutoConfig.from_pretrained(base).get_text_config().to_dict()
    own = text | {"hidden_size": 32, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    own |= {"vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    config = transformers.Gemma4AssistantConfig(
        text_config=own | {"enable_moe_block": False},
        backbone_hidden_size=text["hidden_size"],
        use_ordered_embeddings=clustered,
        num_centroids=37,
        centroid_intermediate_top_k=5,
    )
    assistant = _perturbed(transformers.Gemma4AssistantForCausalLM(config))
    if clustered:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(text["vocab_size"]))
    assistant.save_pretrained(folder)
    return assistant


@torch.no_grad()
def assistants_guesses(assistant, model, tokens, count):
    ids = torch.tensor([tokens])
    out = model(input_ids=ids[:, :-1], output_hidden_states=True, return_shared_kv_states=True)
    shared = dict(out.shared_kv_states)
    window = assistant.config.text_config.sliding_window
    shared["sliding_attention"] = [each[:, :, -window:] for each in shared["sliding_attention"]]
    state, token, logits = out.hidden_states[-1][:, -1:], ids[:, -1:], []
    for _ in range(count):
        guessed = assistant(
            inputs_embeds=torch.cat([model.get_input_embeddings()(token), state], -1),
            position_ids=torch.tensor([[len(tokens) - 1]]),
            shared_kv_states=shared,
        )
        logits.append(guessed.logits[0, 0])
        state, token = guessed.last_hidden_state, guessed.logits.argmax(-1)
    return logits
