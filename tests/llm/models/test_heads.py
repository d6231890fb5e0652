"""A draft head guesses what its makers' own code guesses. A wrong one would only be slow."""

import shutil

import numpy as np
import pytest
import torch

import trueno
from tests.llm.checkpoints import VOCAB_SIZE
from tests.llm.families import IDS, WINDOW, Checkpoint, assert_exact
from tests.llm.heads import add_head_as_layer, add_qwen_head, save_gemma_head
from tests.llm.published import published
from tests.support import llama_cpp, targets
from tests.support.reference import PROSE, mean_kl
from trueno.core.errors import InvalidValueError
from trueno.llm.convert.weights import convert
from trueno.llm.models import heads
from trueno.llm.models.network import Network
from trueno.llm.models.state import Kv, SharedKv
from trueno.llm.opening import open_model
from trueno.llm.synthetic import SHAPES, ModelShape, write_random_model

slow = pytest.mark.slow
SEEN = 20
GEMMA = "gemma4_text, shared KV"
TARGETS = [
    pytest.param(name, marks=[] if name in ("cpu", "native") else [slow])
    for name in targets.select("cpu", "native", "vulkan", "cuda")
]


@pytest.fixture(autouse=True)
def few_frequent_tokens(monkeypatch, tmp_path):
    monkeypatch.setattr(heads, "FREQUENT_TOKENS", 500)
    monkeypatch.setenv("TRUENO_CACHE", str(tmp_path / "cache"))


def guess_twice(file, target="cpu"):
    """The head's tokens, and its logits after each token that was seen and after one more guess."""
    device, network = targets.shared_device(target, activations="f32"), Network(file)
    head, weights, g = network.head, network.upload(device), trueno.ComputeGraph()
    memories = [allocate(device, state) for state in network.states]

    def integers(values):
        return g.constant(device.upload(list(values), "i32"))

    def views(positions):
        found = []
        for state, memory in zip(network.states, memories, strict=True):
            found.append(found[state.layer] if memory is None else memory.at(positions))
        return found

    positions = integers(range(SEEN))
    tokens, following = integers(IDS[:SEEN]), integers(IDS[1 : SEEN + 1])
    _, hidden = network.forward_with_hidden(g, weights, tokens, positions, views(positions))
    hidden = head.start(g, weights, hidden)
    first, hidden = head.forward(g, weights, following, hidden, positions, views(positions))
    last = integers([SEEN if head.keeps_state else SEEN - 1])
    second, _ = head.forward(g, weights, integers([IDS[SEEN + 1]]), hidden[-1:], last, views(last))
    g.output("guesses", np.concatenate([first, second]))
    return head.tokens, device.compile(g).run_sync().outputs["guesses"]


def allocate(device, state):
    if isinstance(state, SharedKv):
        return None
    if isinstance(state, Kv):
        sizes = {"kv_heads": state.kv_heads, "head_dim": state.head_dim}
        sizes |= {"value_dim": state.value_dim, "latent": state.latent}
        rotary = {name: x for name, x in vars(state.rotary).items() if name != "axes"}
        return trueno.KvCache(device, 64, dtype="f32", **sizes, **rotary)
    return trueno.RecurrentState(device, 1, conv=state.conv, memory=state.memory)


def assert_guesses_as_qwen(file, saved, head, target="cpu"):
    hidden = saved.model.model(torch.tensor([IDS[:SEEN]]), use_cache=False).last_hidden_state[0]
    _, states = head(saved.model, hidden, IDS[1 : SEEN + 1])
    expected, _ = head(saved.model, torch.cat([hidden, states[-1:]]), IDS[1 : SEEN + 2])
    tokens, found = guess_twice(file, target)
    assert expected.std() > 1 and len(tokens) < VOCAB_SIZE
    np.testing.assert_allclose(found, expected.numpy()[:, tokens], atol=2e-3)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    saved = Checkpoint.of(tmp_path_factory.mktemp("qwen"), "qwen3_5_text")
    return saved, add_qwen_head(saved)


@pytest.mark.parametrize("target", TARGETS)
def test_qwen_s_head_is_converted_with_its_model(qwen, target):
    assert_guesses_as_qwen(open_model(qwen[0].converted()), *qwen, target)


def test_a_model_s_own_logits_do_not_depend_on_its_head(qwen):
    saved, _ = qwen
    assert_exact(saved)
    ids, logits = llama_cpp.logits(saved.converted(), PROSE[:100])
    assert mean_kl(saved.logits(ids), logits) < 1e-3


def test_a_head_may_have_experts(tmp_path):
    saved = Checkpoint.of(tmp_path, "qwen3_5_moe_text")
    head = add_qwen_head(saved)
    assert_guesses_as_qwen(open_model(saved.converted()), saved, head)


@slow
def test_qwen_s_head_is_read_from_llama_cpp_s_file_or_from_one_beside_it(qwen, tmp_path):
    folder = qwen[0].folder
    assert_guesses_as_qwen(open_model(published(folder)), *qwen)
    path = shutil.copy(published(folder, "--no-mtp"), tmp_path / "model-F32.gguf")
    assert Network(open_model(path)).head is None
    shutil.copy(published(folder, "--mtp"), tmp_path / "mtp-model-F32.gguf")
    assert_guesses_as_qwen(open_model(path), *qwen)


def assert_guesses_as_gemma(file, model, head, target="cpu"):
    seen = model.model(torch.tensor([IDS[:SEEN]]), use_cache=False, return_shared_kv_states=True)
    caches = dict(seen.shared_kv_states)
    caches["sliding_attention"] = [x[:, :, -WINDOW:] for x in caches["sliding_attention"]]
    hidden, expected = seen.last_hidden_state[:, -1:], []
    for token in IDS[SEEN : SEEN + 2]:
        both = torch.cat([model.model.embed_tokens(torch.tensor([[token]])), hidden], -1)
        out = head(inputs_embeds=both, position_ids=torch.tensor([[SEEN]]), shared_kv_states=caches)
        hidden = out.last_hidden_state
        expected.append(out.logits[0, 0].numpy())
    tokens, found = guess_twice(file, target)
    assert np.std(expected) > 1
    np.testing.assert_allclose(found[-2:], np.array(expected)[:, tokens], atol=2e-3)


@pytest.fixture(scope="module")
def gemma_head(tmp_path_factory):
    folder = tmp_path_factory.mktemp("head")
    return save_gemma_head(folder), convert(folder, folder / "head.gguf", "f32")


@pytest.mark.parametrize("target", TARGETS)
def test_gemma_s_head_attends_to_the_model_s_caches(checkpoint, gemma_head, target):
    saved, (head, path) = checkpoint(GEMMA), gemma_head
    assert_guesses_as_gemma(open_model(saved.converted(), draft=path), saved.model, head, target)


@slow
def test_gemma_s_head_is_read_as_llama_cpp_writes_it(checkpoint, gemma_head):
    saved, (head, path) = checkpoint(GEMMA), gemma_head
    file = open_model(published(saved.folder), draft=published(path.parent))
    assert_guesses_as_gemma(file, saved.model, head)


@pytest.mark.parametrize(
    ("model", "head"),
    [("m-F32", "mtp-m-F32"), ("m-F32", "MTP/m-MTP-F32"), ("F32/m-F32", "mtp-m")],
)
def test_a_head_beside_its_model_is_found(checkpoint, gemma_head, tmp_path, model, head):
    for source, name in ((checkpoint(GEMMA).converted(), model), (gemma_head[1], head)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(source, tmp_path / f"{name}.gguf")
    (tmp_path / "mtp-m-F32-damaged.gguf").write_text("GGUF")
    assert Network(open_model(tmp_path / f"{model}.gguf")).head is not None


def test_a_checkpoint_s_head_is_found_in_the_folder_beside_it(checkpoint, gemma_head, tmp_path):
    shutil.copytree(checkpoint(GEMMA).folder, tmp_path / "gemma")
    shutil.copytree(gemma_head[1].parent, tmp_path / "gemma-assistant")
    assert Network(open_model(tmp_path / "gemma")).head is not None


def test_another_model_s_head_is_refused_when_named_and_else_passed_over(
    checkpoint, gemma_head, tmp_path
):
    save_gemma_head(tmp_path / "other", global_head_dim=64)
    other = convert(tmp_path / "other", tmp_path / "mtp-m.gguf")
    path = shutil.copy(checkpoint(GEMMA).converted(), tmp_path / "m.gguf")
    assert Network(open_model(path)).head is None
    with pytest.raises(InvalidValueError, match=r"mtp-m.gguf.*fits none of the model's layers"):
        open_model(path, draft=other)
    with pytest.raises(InvalidValueError, match="not a draft head for gemma2"):
        open_model(checkpoint("gemma2").converted(), draft=gemma_head[1])
    with pytest.raises(InvalidValueError, match="this is a draft head"):
        trueno.llm.load(other)


def test_markers_and_characters_are_guessed_though_their_ids_come_late():
    texts = ["word"] * 600 + ["<|im_end|>", "<unused7>", ",", "\u2581", "\u65e5", "rare"]
    kinds = [1] * 600 + [3, 4, 1, 1, 1, 1]
    metadata = {"tokenizer.ggml.tokens": texts, "tokenizer.ggml.token_type": kinds}
    assert heads.frequent_tokens(metadata, len(texts)) == (*range(500), 600, 602, 603)


def test_a_generated_model_may_have_a_head(tmp_path):
    settings = {**SHAPES["hybrid"].settings, "nextn_predict_layers": 1}
    shape = ModelShape("qwen35", 4, 64, 64, 2, 1, 64, 512, settings=settings)
    network = Network(open_model(write_random_model(tmp_path / "m.gguf", shape)))
    assert network.head.keeps_state and len(network.states) == 5


@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite"])
def test_a_head_that_is_stored_as_one_more_layer_is_read(tmp_path, family):
    saved = Checkpoint.of(tmp_path, family)
    head = add_head_as_layer(saved)
    assert_guesses_as_qwen(open_model(saved.converted()), saved, head)
