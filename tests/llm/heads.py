"""Random draft heads, saved as their makers publish them."""

import copy
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.llm.checkpoints import edit_json, save_byte_pairs
from tests.llm.families import ALTERNATING, GEMMA4, SIZES, perturb, random_model


class QwenHead(torch.nn.Module):
    """transformers has no such class, so this joins its layer and its norms."""

    def __init__(self, model):
        super().__init__()
        width = model.config.hidden_size
        norm = partial(type(model.model.norm), eps=model.config.rms_norm_eps)
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = norm(width), norm(width)
        self.layers = torch.nn.ModuleList([copy.deepcopy(model.model.layers[-1])])
        self.norm = norm(width)
        torch.manual_seed(1)
        perturb(self.eval().requires_grad_(False), model.config.model_type)

    def forward(self, model, hidden, tokens):
        """The logits and next states, for a sequence of states and the tokens after them."""
        count = len(tokens)
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(torch.tensor([tokens])))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden[None])], -1))
        mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
        positions = torch.arange(count)[None]
        if hasattr(model.model.rotary_emb, "mrope_section"):
            positions = positions.expand(3, 1, count)
        turns = model.model.rotary_emb(x, positions)
        x = self.norm(self.layers[0](x, position_embeddings=turns, attention_mask=mask))
        return model.lm_head(x)[0], x[0]


def add_qwen_head(saved):
    """Put a head into a checkpoint, and return it."""
    head, path = QwenHead(saved.model), saved.folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors |= {f"mtp.{name}": tensor for name, tensor in head.state_dict().items()}
    path.unlink()
    save_file(tensors, path)
    edit_json(saved.folder / "config.json", mtp_num_hidden_layers=1)
    return head


def add_head_as_layer(saved):
    """The same kind of head, under the names that DeepSeek and GLM give it."""
    head, path = QwenHead(saved.model), saved.folder / "model.safetensors"
    names = {
        "layers.0.": "",
        "fc.": "eh_proj.",
        "pre_fc_norm_embedding.": "enorm.",
        "pre_fc_norm_hidden.": "hnorm.",
        "norm.": "shared_head.norm.",
    }
    block = f"model.layers.{saved.model.config.num_hidden_layers}."
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors[f"{block}embed_tokens.weight"] = saved.model.model.embed_tokens.weight.clone()
    for name, tensor in head.state_dict().items():
        start = next(start for start in names if name.startswith(start))
        tensors[block + names[start] + name.removeprefix(start)] = tensor
    path.unlink()
    save_file(tensors, path)
    return head


def save_gemma_head(folder, **changes):
    """A head for the family "gemma4_text, shared KV"."""
    text = {
        **SIZES,
        **GEMMA4,
        "hidden_size": 64,
        "layer_types": ALTERNATING,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "num_kv_shared_layers": 2,
        "final_logit_softcapping": None,
        **changes,
    }
    config = transformers.AutoConfig.for_model(
        "gemma4_assistant", text_config=text, backbone_hidden_size=SIZES["hidden_size"]
    )
    head = random_model(config)
    head.save_pretrained(folder)
    save_byte_pairs(folder, transformers.Qwen2Tokenizer)
    return head
