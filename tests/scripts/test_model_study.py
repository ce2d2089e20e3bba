import json

import language_model
import numpy as np
import pytest
import study
import typer
from safetensors.numpy import save_file
from typer.testing import CliRunner

import ascendjax as aj

FLOAT32 = aj.Recipe(None, None)
WORDS = ["the", "tide", "is", "high", "low", "[bold]"]


@pytest.fixture
def folder(tmp_path, rng):
    """A two-layer Llama with random weights, saved as the hub saves one."""
    settings = {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 16,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    }
    layer = {"input_layernorm": (8,), "post_attention_layernorm": (8,), "mlp.down_proj": (8, 16)}
    layer |= {f"self_attn.{n}_proj": (4 if n in "kv" else 8, 8) for n in "qkvo"}
    layer |= {f"mlp.{n}_proj": (16, 8) for n in ("gate", "up")}
    shapes = {f"layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (len(WORDS), 8), "norm": (8,)}
    tensors = {f"model.{n}.weight": rng.standard_normal(s, np.float32) for n, s in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(settings))
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[bold]"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tmp_path


def run(folder, *arguments):
    app = typer.Typer()
    app.command()(study.main)
    options = ["--model", folder, "--plot", folder / "plot.png", "--recipe", "int8", *arguments]
    return CliRunner().invoke(app, list(map(str, options)))


def test_a_study_of_a_folder_and_a_text(folder):
    (folder / "text.txt").write_text("the tide is high\r\nthe tide is low the", "utf-8-sig")
    assert study.tokenize(folder, folder / "text.txt").tolist() == [0, 1, 2, 3, 0, 1, 2, 4, 0]
    result = run(folder, "--text", folder / "text.txt")
    assert result.exit_code == 0, result.output
    assert "the first 8 of 9 tokens" in result.stdout
    row = next(line.split() for line in result.stdout.splitlines() if line.split()[0] == "int8")
    assert 0.2 < float(row[3].rstrip("%")) < 3
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_scores():
    def trace(probabilities, vectors):
        return language_model.Trace(np.log(np.float32(probabilities)), *[np.float32([vectors])] * 3)

    result = study.score(
        trace([[0.75, 0.25], [0.9, 0.1]], [[3, 4], [1, 0]]),
        trace([[0.4, 0.6], [0.9, 0.1]], [[3, 5], [1, 0]]),
    )
    kl = (0.75 * np.log(0.75 / 0.4) + 0.25 * np.log(0.25 / 0.6)) / 2
    np.testing.assert_allclose(np.hstack(result), [kl, 0.5, 0.1, 0.1], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("text.txt", "the tide is high".encode("utf-16"), "not UTF-8"),
        ("text.txt", b"", "holds 0 tokens"),
        ("plot.png", b"mine", "Pass --force"),
        ("config.json", b'{"model_type": "bert"}', "model_type is 'bert'"),
        ("config.json", b'{"model_type": "llama", "mlp_bias": true}', "mlp_bias is True"),
        ("config.json", b"{", "damaged"),
        ("model.safetensors", b"cut short", "damaged"),
    ],
)
def test_refusals(folder, name, content, message):
    (folder / "text.txt").write_text("the tide is high")
    (folder / name).write_bytes(content)
    result = run(folder, "--text", folder / "text.txt")
    assert result.exit_code == 2 and message in result.stderr
    assert (folder / name).read_bytes() == content


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_float32_matches_the_models_own_implementation(name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    folder = language_model.locate(name)
    tokens = study.tokenize(folder, study.BUILT_IN_TEXT)[:128]
    config, weights = language_model.load(folder)
    actual = np.asarray(language_model.forward(config, FLOAT32, weights, tokens).logits)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor(tokens[None]).long()).logits[0].numpy()
    print(f"{name}: logits differ by at most {np.abs(actual - expected).max():.1e}")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3)
